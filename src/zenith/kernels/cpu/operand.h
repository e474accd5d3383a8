// The operands of a matrix product, in either order in memory, and their packing into words.
#pragma once

#include "tile.h"

constexpr i64 STRIP = 2 * TILE_ROWS;  // rows of a left operand that are multiplied at a time

// A matrix by its contracted axis (depth) and its other one. One of the two strides is 1.
// A word holds one float, or with PER == 2 two bf16 values that are neighbours in depth.
template <class T, int PER>
struct Operand {
  const T* data;
  i64 size, stride, depth, depth_stride;

  i64 words() const { return (depth + PER - 1) / PER; }

  // Loads LANES x LANES words from (first, word) on, zero past the edges, with words along the lanes or not.
  template <bool WHOLE>
  INLINE void fetch(Vec (&square)[LANES], i64 first, i64 word, bool words_along_lanes) const {
    const i64 count = std::min<i64>(LANES, size - first), deep = std::min<i64>(LANES * PER, depth - word * PER);
    const T* corner = data + first * stride + word * PER * depth_stride;
    if (depth_stride == 1) {
      UNROLLED for (int i = 0; i < LANES; i++) {
        square[i] = Vec{};
        if (!WHOLE && i >= count) continue;
        if constexpr (PER == 1) square[i] = load(corner + i * stride, WHOLE ? LANES : deep);
        else std::memcpy(&square[i], corner + i * stride, WHOLE ? sizeof(Vec) : deep * sizeof(T));
        if (WHOLE) __builtin_prefetch(corner + i * stride + 2 * LANES * PER);
        if (WHOLE) __builtin_prefetch(corner + (i + LANES) * stride, 0, 2);
      }
    } else {
      UNROLLED for (int i = 0; i < LANES; i++) {
        Vec rows[PER] = {};
        UNROLLED for (int j = 0; j < PER; j++) {
          const T* row = corner + (i * PER + j) * depth_stride;
          if (WHOLE || i * PER + j < deep) rows[j] = load(row, WHOLE ? LANES : count);
          if (WHOLE) __builtin_prefetch(row + 3 * LANES * PER * depth_stride, 0, 2);
        }
        if constexpr (PER == 1) square[i] = rows[0];
        else square[i] = (Vec)((Words)rows[0] >> 16 | (Words)rows[1]);
      }
    }
    if (words_along_lanes != (depth_stride == 1)) transpose(square);
  }

  __attribute__((noinline)) void pack(float* to, i64 to_stride, i64 first, i64 word, bool words_along_lanes) const {
    Vec square[LANES];
    if (first + LANES <= size && (word + LANES) * PER <= depth) fetch<true>(square, first, word, words_along_lanes);
    else fetch<false>(square, first, word, words_along_lanes);
    UNROLLED for (int i = 0; i < LANES; i++) store(to + i * to_stride, square[i]);
  }

  // Packs the matrix as a right operand: [words, columns]. It reads in the order that `fetch` prefetches in.
  void pack_panel(float* to, i64 first, i64 columns, i64 word, i64 words) const {
    const i64 width = std::min(columns, size - first), at_once = depth_stride == 1 ? LANES : width;
    for (i64 group = 0; group < width; group += at_once)
      for (i64 at = 0; at < words; at += LANES)
        for (i64 column = group; column < group + at_once; column += LANES)
          pack(to + at * columns + column, columns, first + column, word + at, false);
  }

  // Packs the matrix as a left operand: [size, stride], by all threads together.
  void pack_rows(float* to, i64 to_stride) const {
    constexpr i64 GROUP = 4 * LANES;
    const i64 across = (words() + LANES - 1) / LANES;
    SHARED_FOR(task, (size + GROUP - 1) / GROUP * across, static) {
      const i64 group = task / across * GROUP, word = task % across * LANES;
      for (i64 row = group; row < std::min(group + GROUP, size); row += LANES)
        pack(to + row * to_stride + word, to_stride, row, word, true);
    }
  }

  bool is_rows_of_words() const { return sizeof(T) * PER == 4 && depth_stride == 1 && depth % PER == 0; }
};
