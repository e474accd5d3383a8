// Dequantises GGML's blocks to f32 or bf16, or multiplies by them directly.
// quant/decoders.py is the plain version, and the easier one to read.
#include "quantized.h"

#include "threads.h"

namespace {

using u8 = uint8_t;

constexpr i64 PARALLEL_FROM = 1 << 15;  // weights
constexpr i64 SHARE = 1 << 12;          // weights that a thread expands in one call
constexpr int TOGETHER = 4;              // tokens that share one reading of a row

INLINE Ints bytes(const u8* from) {
#if defined(__AVX512F__)
  return (Ints)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i*)from));
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)from));
#else
  return Ints{from[0], from[1], from[2], from[3]};
#endif
}

INLINE Ints signed_bytes(const u8* from) {
#if defined(__AVX512F__)
  return (Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i*)from));
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from));
#else
  return (bytes(from) ^ 128) - 128;
#endif
}

INLINE Vec floats(Ints codes) { return __builtin_convertvector(codes, Vec); }

INLINE Vec halves(const u8* from) {
  Halves bits;
  std::memcpy(&bits, from, sizeof bits);
#if defined(__AVX512F__)
  return _mm512_cvtph_ps((__m256i)bits);
#elif defined(__F16C__) && defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)bits);
#else
  const Words size = widen(bits) & 0x7FFF, exponent = size < 0x7C00 ? (112 << 23) + Words{} : (224 << 23) + Words{};
  return (Vec)((size < 0x400 ? (Words)(floats((Ints)size) * 0x1p-24f) : (size << 13) + exponent) | widen(bits) >> 15 << 31);
#endif
}

// Unpacks the codes from `at` on. Each RUN bytes hold RUN codes in their lowest bits, the next RUN above those.
template <int BITS, int RUN>
INLINE Ints fields(const u8* from, int at) {
  constexpr int PER_RUN = RUN * 8 / BITS;
  return bytes(from + at / PER_RUN * RUN + at % RUN) >> (at % PER_RUN / RUN * BITS) & ((1 << BITS) - 1);
}

INLINE Ints fifth_bits(const u8* from, int at) {
  int32_t bits;
  std::memcpy(&bits, from, sizeof bits);
  return ((bits + Ints{}) >> (lane_numbers() + at) & 1) << 4;
}

const float IQ4_LEVELS[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
const float FP4_LEVELS[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};  // twice E2M1's

INLINE Vec look_up(const float (&levels)[16], Ints codes) {
#if defined(__AVX512F__)
  return _mm512_permutexvar_ps((__m512i)codes, load(levels));
#elif defined(__AVX2__)
  return codes < 8 ? _mm256_permutevar8x32_ps(load(levels), (__m256i)codes)
                   : _mm256_permutevar8x32_ps(load(levels + 8), (__m256i)codes);
#else
  return Vec{levels[codes[0]], levels[codes[1]], levels[codes[2]], levels[codes[3]]};
#endif
}

// Returns 2 ^ (exponent - 128), which is a denormal for the lowest two.
INLINE Vec fp4_scale(uint32_t exponent) {
  return (Vec)((exponent < 2 ? 0x200000u << exponent : (exponent - 1) << 23) + Words{});
}

// quant/shipped.py has these three types. Each block starts with an f32 scale.
constexpr float NF4_LEVELS[16] = {
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0};
constexpr float BITSANDBYTES_FP4_LEVELS[16] = {0, 1. / 192,  2. / 3,  1,  1. / 3,  0.5,  1. / 6,  0.25,
                                               0, -1. / 192, -2. / 3, -1, -1. / 3, -0.5, -1. / 6, -0.25};

INLINE float single(const u8* from) {
  float value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

INLINE Vec e4m3(Ints codes) {
  const Ints size = codes & 127;
  const Ints bits = size < 8 ? (Ints)(floats(size) * 0x1p-9f) : (size << 20) + (120 << 23);
  return (Vec)(bits | codes >> 7 << 31);
}

// Q4_K and Q5_K: scale * code - minimum, with both as 6-bit multiples of the block's two units.
INLINE Vec with_minimum(const u8* block, int at, Ints codes) {
  const u8* pair = block + 4 + at / 32;
  const int scale = at < 128 ? pair[0] & 63 : (pair[4] & 15) | pair[-4] >> 6 << 4;
  const int minimum = at < 128 ? pair[4] & 63 : pair[4] >> 4 | pair[0] >> 6 << 4;
  return floats(codes) * (half(block) * scale) - half(block + 2) * minimum;
}

INLINE void store_two(float* to, Vec first, Vec second) { store(to, first), store(to + LANES, second); }

INLINE void store_two(bf16* to, Vec first, Vec second) {
#if defined(__AVX512BF16__)
  store(reinterpret_cast<float*>(to), (Vec)_mm512_cvtne2ps_pbh(second, first));
#else
  store(to, first), store(to + LANES, second);
#endif
}

// `weights(block, at)` gives LANES weights. Unrolled, every shift and offset in it is a constant.
template <int WEIGHTS, class T, class Weights>
INLINE void expand_block(const u8* block, T* out, Weights weights) {
  Vec values[WEIGHTS / LANES];  // stored afterwards, since a store might change the block's scales
#pragma GCC unroll 64
  for (int at = 0; at < WEIGHTS; at += LANES) values[at / LANES] = weights(block, at);
#pragma GCC unroll 64
  for (int at = 0; at < WEIGHTS; at += 2 * LANES) store_two(out + at, values[at / LANES], values[at / LANES + 1]);
}

template <class T>
void (*ROW_EXPANDERS[64])(const u8* blocks, T* out, i64 count);  // by GGML's number

template <class T>
void expand(i64 type, i64 weights, i64 bytes, const u8* blocks, T* out, i64 count) {
  PARALLEL_FOR(run, (count + SHARE - 1) / SHARE, count > PARALLEL_FROM) {
    ROW_EXPANDERS<T>[type](blocks + run * (SHARE / weights) * bytes, out + run * SHARE, std::min(SHARE, count - run * SHARE));
  };
}

// Multiplies one row of the matrix by up to TOKENS rows of x. Several sums a token keep the multiplier busy.
template <int WEIGHTS, int BYTES, int TOKENS = TOGETHER, class Weights>
INLINE void multiply_row(const u8* block, const float* x, float* out, i64 tokens, i64 rows, i64 columns, Weights weights) {
  if constexpr (TOKENS == TOGETHER)
    if (tokens == 1) return multiply_row<WEIGHTS, BYTES, 1>(block, x, out, tokens, rows, columns, weights);
  const float* inputs[TOKENS];  // a short group repeats its last
  for (int n = 0; n < TOKENS; n++) inputs[n] = x + std::min<i64>(n, tokens - 1) * columns;
  Vec sums[2 * TOKENS] = {};
  for (i64 start = 0; start < columns; start += WEIGHTS, block += BYTES)
#pragma GCC unroll 64
    for (int at = 0; at < WEIGHTS; at += LANES) {
      if (at % 64 == 0) __builtin_prefetch(block + at * BYTES / WEIGHTS + AHEAD);
      const Vec values = weights(block, at);
      UNROLLED for (int n = 0; n < TOKENS; n++) sums[2 * n + at / LANES % 2] += values * load(inputs[n] + start + at);
    }
  UNROLLED for (int n = 0; n < TOKENS; n++) out[std::min<i64>(n, tokens - 1) * rows] = sum(sums[2 * n] + sums[2 * n + 1]);
}

// out [tokens, rows] = x [tokens, columns] times the transposed matrix, which is never written out.
template <int WEIGHTS, int BYTES, class Weights>
void multiply(const u8* blocks, const float* x, float* out, i64 tokens, i64 rows, i64 columns, Weights weights) {
  PARALLEL_FOR(row, rows, rows * columns > PARALLEL_FROM) {
    for (i64 first = 0; first < tokens; first += TOGETHER)
      multiply_row<WEIGHTS, BYTES>(blocks + row * (columns / WEIGHTS) * BYTES, x + first * columns,
                                   out + first * rows + row, tokens - first, rows, columns, weights);
  };
}

}  // namespace

void expand_row(i64 type, const u8* blocks, float* out, i64 count) { ROW_EXPANDERS<float>[type](blocks, out, count); }
void expand_row(i64 type, const u8* blocks, bf16* out, i64 count) { ROW_EXPANDERS<bf16>[type](blocks, out, count); }

// Defines expand_NAME and multiply_NAME. The last argument is an expression of block `b` and position `at`.
#define KIND(NAME, TYPE, WEIGHTS, BYTES, ...)                                                       \
  static const auto NAME##_at = [](const u8* b, int at) LAMBDA_INLINE { return __VA_ARGS__; };      \
  template <class T>                                                                                \
  static void row_of_##NAME(const u8* block, T* out, i64 count) {                                   \
    for (i64 at = 0; at < count; at += WEIGHTS, block += BYTES) {                                   \
      __builtin_prefetch(block + AHEAD);                                                            \
      expand_block<WEIGHTS>(block, out + at, NAME##_at);                                            \
    }                                                                                               \
  }                                                                                                 \
  __attribute__((constructor)) static void list_##NAME() {                                          \
    ROW_EXPANDERS<float>[TYPE] = row_of_##NAME, ROW_EXPANDERS<bf16>[TYPE] = row_of_##NAME;          \
  }                                                                                                 \
  extern "C" void expand_##NAME##_f32(const u8* blocks, float* out, i64 count) {                    \
    expand(TYPE, WEIGHTS, BYTES, blocks, out, count);                                               \
  }                                                                                                 \
  extern "C" void expand_##NAME##_bf16(const u8* blocks, bf16* out, i64 count) {                    \
    expand(TYPE, WEIGHTS, BYTES, blocks, out, count);                                               \
  }                                                                                                 \
  extern "C" void multiply_##NAME##_f32(const u8* blocks, const float* x, float* out, i64 tokens,   \
                                        i64 rows, i64 columns) {                                    \
    multiply<WEIGHTS, BYTES>(blocks, x, out, tokens, rows, columns, NAME##_at);                     \
  }

KIND(f16, 1, 32, 64, halves(b + 2 * at))
KIND(bf16, 30, 32, 64, load(reinterpret_cast<const bf16*>(b) + at))
KIND(q4_0, 2, 32, 18, floats(fields<4, 16>(b + 2, at) - 8) * half(b))
KIND(q4_1, 3, 32, 20, floats(fields<4, 16>(b + 4, at)) * half(b) + half(b + 2))
KIND(q5_0, 6, 32, 22, floats((fields<4, 16>(b + 6, at) | fifth_bits(b + 2, at)) - 16) * half(b))
KIND(q5_1, 7, 32, 24, floats(fields<4, 16>(b + 8, at) | fifth_bits(b + 4, at)) * half(b) + half(b + 2))
KIND(q8_0, 8, 32, 34, floats(signed_bytes(b + 2 + at)) * splat_half(b))
KIND(q2_k, 10, 256, 84,
     floats(fields<2, 32>(b + 16, at)) * (half(b + 80) * (b[at / 16] & 15)) - half(b + 82) * (b[at / 16] >> 4))
KIND(q3_k, 11, 256, 110,
     floats((fields<2, 32>(b + 32, at) | fields<1, 32>(b, at) << 2) - 4) *
         (half(b + 108) *
          (((b[96 + at / 16 % 8] >> at / 128 * 4 & 15) | (b[104 + at / 16 % 4] >> at / 64 * 2 & 3) << 4) - 32)))
KIND(q4_k, 12, 256, 144, with_minimum(b, at, fields<4, 32>(b + 16, at)))
KIND(q5_k, 13, 256, 176, with_minimum(b, at, fields<4, 32>(b + 48, at) | fields<1, 32>(b + 16, at) << 4))
KIND(q6_k, 14, 256, 210,
     floats((fields<4, 64>(b, at) | fields<2, 32>(b + 128, at) << 4) - 32) *
         (half(b + 208) * int8_t(b[192 + at / 16])))
KIND(iq4_nl, 20, 32, 18, look_up(IQ4_LEVELS, fields<4, 16>(b + 2, at)) * half(b))
KIND(nf4, 61, 64, 36, look_up(NF4_LEVELS, fields<4, 32>(b + 4, at)) * single(b))
KIND(fp4, 62, 64, 36, look_up(BITSANDBYTES_FP4_LEVELS, fields<4, 32>(b + 4, at)) * single(b))
KIND(fp8, 63, 64, 68, e4m3(bytes(b + 4 + at)) * single(b))
KIND(mxfp4, 39, 32, 17, look_up(FP4_LEVELS, fields<4, 16>(b + 1, at)) * fp4_scale(b[0]))
KIND(iq4_xs, 23, 256, 136,
     look_up(IQ4_LEVELS, fields<4, 16>(b + 8, at)) *
         (half(b) *
          (((b[4 + at / 64] >> at / 32 % 2 * 4 & 15) | (b[2 + at / 128] >> at / 32 % 4 * 2 & 3) << 4) - 32)))
