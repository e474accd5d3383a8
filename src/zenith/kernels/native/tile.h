// Small matrix products that stay in the first-level cache, for attention.
//
// Operands are 32-bit words. With a bf16 dot instruction a word holds two bf16 values that are neighbours
// along the contracted axis; otherwise it holds one float. Code above this file is the same for both.
#pragma once

#include <memory>

#include "simd.h"

#if defined(__AVX512BF16__)
constexpr bool HAS_BF16_DOT = true;
#else
constexpr bool HAS_BF16_DOT = false;
#endif

template <class T>
constexpr int PER_WORD = HAS_BF16_DOT && std::is_same_v<T, bf16> ? 2 : 1;

using Word = uint32_t __attribute__((may_alias));

constexpr int TILE_ROWS = 4;
constexpr int TILE_VECTORS = LANES == 8 ? 2 : 4;  // AVX2 has 16 registers, the others 32
constexpr int TILE_COLUMNS = TILE_VECTORS * LANES;

constexpr i64 round_up(i64 n, i64 multiple) { return (n + multiple - 1) / multiple * multiple; }

// Scratch memory, aligned to a cache line and not initialised.
template <class Element>
struct Scratch {
  struct alignas(64) Line {
    char bytes[64];
  };
  std::unique_ptr<Line[]> lines;
  explicit Scratch(i64 count) : lines(new Line[(count * sizeof(Element) + 63) / 64]) {}
  operator Element*() const { return reinterpret_cast<Element*>(lines.get()); }
};

template <int PER>
INLINE Vec multiply_add(Vec total, Vec a, Vec b) {
#if defined(__AVX512BF16__)
  if constexpr (PER == 2) return _mm512_dpbf16_ps(total, (__m512bh)a, (__m512bh)b);
#endif
  return total + a * b;
}

// A vector of words from PER consecutive rows of floats: the layout of a right operand.
template <int PER>
INLINE Vec interleave(const Vec (&rows)[PER]) {
  if constexpr (PER == 2) return (Vec)(widen(narrow(rows[0])) | widen(narrow(rows[1])) << 16);
  return rows[0];
}

// Writes floats as consecutive values of one row: the layout of a left operand.
template <int PER>
INLINE void store_operand(float* row, i64 at, Vec x) {
  if constexpr (PER == 2) store(reinterpret_cast<bf16*>(row) + at, x);
  else store(row + at, x);
}

struct Left {
  const float* words;
  i64 row_stride, depth_stride;
};

// out[rows, columns] (+)= left[rows, depth] @ right[depth, columns], with depth counted in words.
// rows is a multiple of TILE_ROWS and columns of TILE_COLUMNS.
template <int PER, bool ADD>
INLINE void product(float* out, Left left, const float* right, i64 rows, i64 columns, i64 depth) {
  for (i64 column = 0; column < columns; column += TILE_COLUMNS)
    for (i64 row = 0; row < rows; row += TILE_ROWS) {
      float* corner = out + row * columns + column;
      Vec tile[TILE_ROWS][TILE_VECTORS];
#pragma GCC unroll 16
      for (int i = 0; i < TILE_ROWS * TILE_VECTORS; i++) {
        const int r = i / TILE_VECTORS, v = i % TILE_VECTORS;
        tile[r][v] = ADD ? load(corner + r * columns + v * LANES) : Vec{};
      }
      const float* a = left.words + row * left.row_stride;
      const float* b = right + column;
      for (i64 k = 0; k < depth; k++, a += left.depth_stride, b += columns)
#pragma GCC unroll 16
        for (int i = 0; i < TILE_ROWS * TILE_VECTORS; i++) {
          const int r = i / TILE_VECTORS, v = i % TILE_VECTORS;
          const Vec broadcast = (Vec)(*reinterpret_cast<const Word*>(a + r * left.row_stride) + Words{});
          tile[r][v] = multiply_add<PER>(tile[r][v], broadcast, load(b + v * LANES));
        }
#pragma GCC unroll 16
      for (int i = 0; i < TILE_ROWS * TILE_VECTORS; i++) {
        const int r = i / TILE_VECTORS, v = i % TILE_VECTORS;
        store(corner + r * columns + v * LANES, tile[r][v]);
      }
    }
}

// to[columns, rows] from from[rows, columns], in words. Both counts are multiples of LANES.
inline void transpose(float* to, const float* from, i64 rows, i64 columns) {
  const Ints low = lane_numbers() / 2 + lane_numbers() % 2 * LANES, high = low + LANES / 2;
  for (i64 row = 0; row < rows; row += LANES)
    for (i64 column = 0; column < columns; column += LANES) {
#if defined(__clang__)
      for (int i = 0; i < LANES; i++)
        for (int j = 0; j < LANES; j++)
          std::memcpy(to + (column + j) * rows + row + i, from + (row + i) * columns + column + j, 4);
#else
      Vec square[LANES], zipped[LANES];
#pragma GCC unroll 16
      for (int i = 0; i < LANES; i++) square[i] = load(from + (row + i) * columns + column);
      // Zipping the upper half of the rows with the lower, log2(LANES) times, transposes them.
#pragma GCC unroll 4
      for (int round = 1; round < LANES; round *= 2) {
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++)
          zipped[i] = __builtin_shuffle(square[i / 2], square[i / 2 + LANES / 2], i % 2 ? high : low);
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) square[i] = zipped[i];
      }
#pragma GCC unroll 16
      for (int i = 0; i < LANES; i++) store(to + (column + i) * rows + row, square[i]);
#endif
    }
}
