// Quantised matrices, one below another, as matmul.cpp reads them: a row at a time.
#pragma once

#include "simd.h"

constexpr i64 AHEAD = 4096;  // bytes; blocks are fetched so long before they are needed
constexpr i64 BF16_TYPE = 30;

INLINE float half(const uint8_t* from) {
  const int bits = from[0] | from[1] << 8;
#if defined(__F16C__) && defined(__AVX2__)
  return _cvtsh_ss(bits);
#else
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float size = (exponent ? (fraction + 1024.f) * (1 << (exponent - 1)) : fraction) * 0x1p-24f;
  return bits >> 15 ? -size : size;
#endif
}

INLINE Vec splat_half(const uint8_t* from) {
#if defined(__F16C__) && defined(__AVX2__) && !defined(__AVX512F__)
  int16_t bits;
  std::memcpy(&bits, from, sizeof bits);
  return _mm256_cvtph_ps(_mm_set1_epi16(bits));
#else
  return splat(half(from));
#endif
}

// matmul.py packs these. The rows span three axes, since a GGUF file may hold them in another order.
struct Part {
  i64 type;  // GGML's number
  const uint8_t* blocks;
  i64 sizes[3], strides[3];

  i64 rows() const { return sizes[0] * sizes[1] * sizes[2]; }
};

struct Parts {
  struct Row {
    i64 type;
    const uint8_t* blocks;
  };

  const Part* first;
  i64 size, depth;  // the rows of them all, and their columns

  INLINE Row row(i64 at) const {
    const Part* part = first;
    for (; at >= part->rows(); part++) at -= part->rows();
    const auto& [type, blocks, sizes, strides] = *part;
    if (at < sizes[2]) return {type, blocks + at * strides[2]};
    const i64 outer = at / sizes[2];
    return {type, blocks + outer / sizes[1] * strides[0] + outer % sizes[1] * strides[1] + at % sizes[2] * strides[2]};
  }
};

void expand_row(i64 type, const uint8_t* blocks, float* out, i64 count);
void expand_row(i64 type, const uint8_t* blocks, bf16* out, i64 count);
