// The AVX-512 instructions that the kernels use, a lane at a time, so that their code runs on any processor.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

template <class T, int BYTES = 64>
using Lanes __attribute__((vector_size(BYTES))) = T;

using __m128i = Lanes<uint8_t, 16>;
using __m256i = Lanes<uint16_t, 32>;
using __m512i = Lanes<int32_t>;
using __m512bh = Lanes<uint16_t>;
using __m512 = Lanes<float>;

enum { _MM_FROUND_TO_NEG_INF = 1, _MM_FROUND_NO_EXC = 8, _CMP_NLT_UQ = 5 };

// Defines an instruction whose result has the last argument in lane i.
#define LANEWISE(Result, NAME, PARAMETERS, ...)                                              \
  __attribute__((noinline)) inline Result NAME PARAMETERS {                                  \
    Result result = {};                                                                      \
    for (int i = 0; i < int(sizeof result / sizeof result[0]); i++) result[i] = __VA_ARGS__; \
    return result;                                                                           \
  }

inline uint16_t to_bf16(float x) {
  uint32_t bits;
  std::memcpy(&bits, &x, sizeof bits);
  return (std::isnan(x) ? bits | 0x400000 : bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

inline float from_bf16(uint32_t bits) {
  float x;
  std::memcpy(&x, &(bits <<= 16), sizeof x);
  return x;
}

inline float from_f16(int bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float finite = exponent ? std::ldexp(fraction + 1024.f, exponent - 25) : std::ldexp(fraction, -24);
  return (bits >> 15 ? -1 : 1) * (exponent < 31 ? finite : fraction ? NAN : INFINITY);
}

LANEWISE(__m128i, _mm_loadu_si128, (const void* from), static_cast<const uint8_t*>(from)[i])
LANEWISE(__m512i, _mm512_cvtepu8_epi32, (__m128i x), x[i])
LANEWISE(__m512i, _mm512_cvtepi8_epi32, (__m128i x), int8_t(x[i]))
LANEWISE(__m512i, _mm512_cvtepu16_epi32, (__m256i x), x[i])
LANEWISE(__m512, _mm512_cvtph_ps, (__m256i x), from_f16(x[i]))
LANEWISE(__m256i, _mm512_cvtneps_pbh, (__m512 x), to_bf16(x[i]))
LANEWISE(__m512bh, _mm512_cvtne2ps_pbh, (__m512 high, __m512 low), to_bf16(i < 16 ? low[i] : high[i - 16]))
LANEWISE(__m512bh, _mm512_permutexvar_epi16, (__m512i order, __m512i x), ((__m512bh)x)[((__m512bh)order)[i] % 32])
LANEWISE(__m512, _mm512_permutexvar_ps, (__m512i order, __m512 x), x[order[i] & 15])
LANEWISE(__m512, _mm512_max_ps, (__m512 a, __m512 b), a[i] > b[i] ? a[i] : b[i])
LANEWISE(__m512, _mm512_reduce_ps, (__m512 x, int), std::isinf(x[i]) ? 0 : x[i] - std::floor(x[i]))
LANEWISE(__m512i, _mm512_cmp_ps_mask, (__m512 a, __m512 b, int), !(a[i] < b[i]))
LANEWISE(__m512, _mm512_maskz_scalef_ps, (__m512i mask, __m512 x, __m512 power),
         mask[i] ? x[i] * std::exp2(std::floor(power[i])) : 0)
LANEWISE(__m512, _mm512_dpbf16_ps, (__m512 total, __m512bh a, __m512bh b),
         total[i] + from_bf16(a[2 * i + 1]) * from_bf16(b[2 * i + 1]) + from_bf16(a[2 * i]) * from_bf16(b[2 * i]))
LANEWISE(__m512i, _mm512_madd_epi16, (__m512i a, __m512i b),
         int16_t(a[i]) * int16_t(b[i]) + (a[i] >> 16) * (b[i] >> 16))

inline float _mm512_reduce_add_ps(__m512 x) {
  for (int i = 1; i < 16; i++) x[0] += x[i];
  return x[0];
}
