// The innermost product of 16-bit integers, which an x86 without bf16 instructions does faster than floats.
//
// A word holds two integers that are neighbours along the contracted axis. Sums have 32 bits.
#pragma once

#include <immintrin.h>

#include "tile.h"

constexpr int INTEGER_ROWS = 3, INTEGER_VECTORS = 4;  // of a tile
constexpr int INTEGER_COLUMNS = INTEGER_VECTORS * LANES;

constexpr float LENGTH = 32700;  // of a vector of integers, with room for their rounding
constexpr float LEAST = 1e-30f;  // added to a sum that gives a scale: far more than it can lose by underflow

// The nearest integers, in the low half of each word: adding 1.5 * 2^23 leaves them in a float's lowest bits.
INLINE Words nearest(Vec x) { return (Words)(x + 12582912.f); }

INLINE Vec nearest_pairs(Vec low, Vec high) { return (Vec)((nearest(low) & 0xFFFF) | nearest(high) << 16); }

// The two bf16 values of each word.
INLINE Vec low_of(Vec pairs) { return (Vec)((Words)pairs << 16); }
INLINE Vec high_of(Vec pairs) { return (Vec)((Words)pairs & 0xFFFF0000); }

INLINE Vec rounded(Vec pairs, Vec scale) { return nearest_pairs(low_of(pairs) * scale, high_of(pairs) * scale); }

INLINE float length_of(const float* pairs, i64 words) {
  Vec lows = splat(LEAST), highs = lows;
  along(words, [&](i64 at, int n) LAMBDA_INLINE {
    const Vec some = load(pairs + at, n);
    lows += low_of(some) * low_of(some), highs += high_of(some) * high_of(some);
  });
  return std::sqrt(sum(lows + highs));
}

// AVX2 has a register to spare for one vector of the right operand. The others must be read by the multiplying
// instruction itself, or the sums spill.
INLINE void multiply_add(Ints& total, Words left, const float* right, bool from_memory) {
#if defined(__AVX512F__)
  total += (Ints)_mm512_madd_epi16((__m512i)left, (__m512i)load(right));
#elif defined(__AVX2__)
#define STEP "vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
  Ints product;
  if (from_memory) asm(STEP : "+x"(total), "=x"(product) : "x"(left), "m"(*reinterpret_cast<const Vec*>(right)));
  else asm(STEP : "+x"(total), "=x"(product) : "x"(left), "x"(load(right)));
#undef STEP
#else
  total += (Ints)_mm_madd_epi16((__m128i)left, (__m128i)load(right));
#endif
}

// Calls finish(row, column, sums) for each vector of left[ROWS, depth] @ right[depth, VECTORS * LANES].
// Rows of `right` are `stride` words apart.
template <int ROWS, int VECTORS, class Finish>
INLINE void multiply_integers(Left left, const float* right, i64 stride, i64 depth, Finish finish) {
  Ints tile[ROWS * VECTORS] = {};
  const Word* words = reinterpret_cast<const Word*>(left.words);

#pragma GCC unroll 2
  for (const float* end = right + depth * stride; right < end; words += left.depth_stride, right += stride)
    UNROLLED for (int i = 0; i < ROWS * VECTORS; i++)
      multiply_add(tile[i], words[i / VECTORS * left.row_stride] + Words{}, right + i % VECTORS * LANES, i % VECTORS);
  UNROLLED for (int i = 0; i < ROWS * VECTORS; i++) {
    asm volatile("" : "+v"(tile[i]));  // or else GCC keeps a second copy of the sums in the loop
    finish(i / VECTORS, i % VECTORS * LANES, tile[i]);
  }
}

INLINE Vec as_floats(Ints sums) { return __builtin_convertvector(sums, Vec); }
