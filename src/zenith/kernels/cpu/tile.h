// The innermost matrix product, on a tile that fits the registers.
//
// Operands are 32-bit words. With a bf16 dot instruction a word holds two bf16 values that are neighbours
// along the contracted axis; otherwise it holds one float. Code above this file is the same for both.
#pragma once

#include <memory>

#include "threads.h"

#if defined(__AVX512BF16__)
constexpr bool HAS_BF16_DOT = true;
#else
constexpr bool HAS_BF16_DOT = false;
#endif

// Whether bf16 is multiplied as in integer_tile.h.
#if !defined(__AVX512BF16__) && (defined(__AVX512BW__) || (defined(__SSE2__) && !defined(__AVX512F__)))
#define BF16_AS_INTEGERS
#endif

template <class T>
constexpr int PER_WORD = HAS_BF16_DOT && std::is_same_v<T, bf16> ? 2 : 1;

using Word = uint32_t __attribute__((may_alias));

// A tile has as many sums as the registers allow: with fewer, each instruction waits for the one before.
constexpr int TILE_ROWS = 6, ROW_MULTIPLE = 4;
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

// Makes a vector of words from PER consecutive rows of floats: the layout of a right operand.
template <int PER>
INLINE Vec interleave(const Vec (&rows)[PER]) {
#if defined(__AVX512BF16__)
  if constexpr (PER == 2) {
    const Ints order = lane_numbers() | (lane_numbers() + LANES) << 16;
    return (Vec)_mm512_permutexvar_epi16((__m512i)order, (__m512i)_mm512_cvtne2ps_pbh(rows[1], rows[0]));
  }
#endif
  return rows[0];
}

// Writes floats as consecutive values of one row: the layout of a left operand.
template <int PER>
INLINE void store_operand(float* row, i64 at, Vec x) {
  if constexpr (PER == 2) store(reinterpret_cast<bf16*>(row) + at, x);
  else store(row + at, x);
}

struct Nothing {
  void operator()() const {}
};

// sums[ROWS, VECTORS * LANES] (+)= rows @ right, held in registers over `depth` words.
// The words of a left row are `step` apart. Rows of `sums` and of `right` are `stride` floats apart.
template <int PER, int ROWS, int VECTORS, class Meanwhile = Nothing>
INLINE void multiply_tile(float* sums, bool add, const float* const (&rows)[ROWS], i64 step, const float* right,
                          i64 stride, i64 depth, Meanwhile at_each_word = {}) {
  Vec tile[ROWS * VECTORS] = {};
  auto place = [&](int i) LAMBDA_INLINE { return sums + i / VECTORS * stride + i % VECTORS * LANES; };
  if (add) {
    UNROLLED for (int i = 0; i < ROWS * VECTORS; i++) __builtin_prefetch(place(i), 1);
  }
  for (i64 at = 0; at < depth * step; at += step, right += stride) {
    at_each_word();
    UNROLLED for (int i = 0; i < ROWS * VECTORS; i++) {
      const Vec broadcast = (Vec)(*reinterpret_cast<const Word*>(rows[i / VECTORS] + at) + Words{});
      tile[i] = multiply_add<PER>(tile[i], broadcast, load(right + i % VECTORS * LANES));
    }
  }
  if (add) {
    UNROLLED for (int i = 0; i < ROWS * VECTORS; i++) tile[i] += load(place(i));
  }
  UNROLLED for (int i = 0; i < ROWS * VECTORS; i++) store(place(i), tile[i]);
}

struct Left {
  const float* words;
  i64 row_stride, depth_stride;
};

// out[rows, columns] (+)= left[rows, depth] @ right[depth, columns], with depth counted in words.
// rows is a multiple of ROW_MULTIPLE, and columns of TILE_COLUMNS.
template <int PER, bool ADD>
INLINE void product(float* out, Left left, const float* right, i64 rows, i64 columns, i64 depth) {
  auto strip = [&](auto height, i64 row) LAMBDA_INLINE {
    constexpr int ROWS = decltype(height)::value;
    const float* starts[ROWS];
    UNROLLED for (int r = 0; r < ROWS; r++) starts[r] = left.words + (row + r) * left.row_stride;
    for (i64 column = 0; column < columns; column += TILE_COLUMNS)
      multiply_tile<PER, ROWS, TILE_VECTORS>(out + row * columns + column, ADD, starts, left.depth_stride,
                                                 right + column, columns, depth);
  };
  i64 row = 0;
  for (; row < rows / (2 * TILE_ROWS) * (2 * TILE_ROWS); row += TILE_ROWS)
    strip(std::integral_constant<int, TILE_ROWS>{}, row);
  for (; row < rows; row += ROW_MULTIPLE) strip(std::integral_constant<int, ROW_MULTIPLE>{}, row);
}

INLINE void transpose(Vec (&square)[LANES]) {
#if defined(__clang__)
  for (int i = 0; i < LANES; i++)
    for (int j = 0; j < i; j++) {
      const uint32_t below = ((Words&)square[i])[j];
      ((Words&)square[i])[j] = ((Words&)square[j])[i];
      ((Words&)square[j])[i] = below;
    }
#else
  // Zipping the upper half of the rows with the lower, log2(LANES) times, transposes them.
  const Ints low = lane_numbers() / 2 + lane_numbers() % 2 * LANES, high = low + LANES / 2;
  UNROLLED for (int round = 1; round < LANES; round *= 2) {
    Vec zipped[LANES];
    UNROLLED for (int i = 0; i < LANES; i++)
      zipped[i] = __builtin_shuffle(square[i / 2], square[i / 2 + LANES / 2], i % 2 ? high : low);
    UNROLLED for (int i = 0; i < LANES; i++) square[i] = zipped[i];
  }
#endif
}

// Transposes from[rows, columns] into to[columns, rows], in words. Both counts are multiples of LANES.
inline void transpose(float* to, const float* from, i64 rows, i64 columns) {
  for (i64 row = 0; row < rows; row += LANES)
    for (i64 column = 0; column < columns; column += LANES) {
      Vec square[LANES];
      UNROLLED for (int i = 0; i < LANES; i++) square[i] = load(from + (row + i) * columns + column);
      transpose(square);
      UNROLLED for (int i = 0; i < LANES; i++) store(to + (column + i) * rows + row, square[i]);
    }
}
