// Multiplies bf16 through 16-bit integers, which an x86 without bf16 instructions does faster than floats.
//
// A chunk of each row and of each column is scaled to the length LENGTH and rounded. So no value leaves 16 bits,
// and by Cauchy and Schwarz no sum leaves 32. Against the chunk's length, that rounding is a fifth of bf16's own.
#pragma once

#include <immintrin.h>

#include <numeric>

#include "operand.h"

struct Integers {
  static constexpr int ROWS = 3, VECTORS = 3;  // of a tile
  static constexpr i64 TILE = VECTORS * LANES, COLUMNS = 2 * TILE, MOST_WORDS = 768;
  static constexpr float LENGTH = 32700;
  static constexpr float LEAST_SQUARES = 1e-30f;  // far more than squares can lose by underflow
  using Source = Operand<bf16, 2>;

  static INLINE Vec first(Vec pairs) { return (Vec)((Words)pairs << 16); }
  static INLINE Vec second(Vec pairs) { return (Vec)((Words)pairs & 0xFFFF0000); }

  // Adding 1.5 * 2^23 leaves the nearest integer in a float's lowest bits.
  static INLINE Vec rounded(Vec pairs, Vec scale) {
    const Vec low = first(pairs) * scale + 12582912.f, high = second(pairs) * scale + 12582912.f;
    return (Vec)(((Words)low & 0xFFFF) | (Words)high << 16);
  }

  static INLINE void multiply_add(Ints& total, Ints a, Ints b) {
#if defined(__AVX512F__)
    total += (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
    total += (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#else
    total += (Ints)_mm_madd_epi16((__m128i)a, (__m128i)b);
#endif
    asm("" : "+v"(total));  // or else the compiler reorders the sums, and runs out of registers
  }

  struct Rows {
    const Source source;
    const i64 chunk;
    const i64 words = source.words(), padded = round_up(words, LANES) + LANES;
    const i64 chunks = chunk ? (words + chunk - 1) / chunk : 0, height = round_up(source.size, std::lcm(STRIP, LANES));
    Scratch<float> packed{height * padded}, units{chunks * height};  // what the integer 1 stands for

    void pack() const {
      if (!words) return;
      const bool in_place = source.is_rows_of_words();
      if (!in_place) source.pack_rows(packed, padded);
#pragma omp for
      for (i64 row = 0; row < height; row++) {
        float* to = packed + row * padded;
        const float* from = in_place ? reinterpret_cast<const float*>(source.data + row * source.stride) : to;
        for (i64 word = 0; word < words; word += chunk) {
          const i64 count = row < source.size ? std::min(chunk, words - word) : 0;
          units[word / chunk * height + row] = round_row(to + word, from + word, count);
        }
      }
    }

    static INLINE float round_row(float* to, const float* from, i64 words) {
      Vec totals[2] = {splat(LEAST_SQUARES), splat(LEAST_SQUARES)};
      along(words, [&](i64 at, int n) LAMBDA_INLINE {
        const Vec pairs = load(from + at, n);
        totals[0] += first(pairs) * first(pairs), totals[1] += second(pairs) * second(pairs);
      });
      const float unit = std::sqrt(sum(totals[0] + totals[1])) / LENGTH;
      along(words, [&](i64 at, int n) LAMBDA_INLINE { store(to + at, rounded(load(from + at, n), splat(1 / unit))); });
      return unit;
    }
  };

  struct Panel {
    const Source source;
    const i64 chunk;
    Scratch<float> packed{chunk * COLUMNS}, units{COLUMNS};  // tile after tile, each [chunk, TILE]
    i64 word = 0, words = 0, width = 0;

    void pack(i64 column, i64 first_word) {
      word = first_word, words = std::min(chunk, source.words() - word);
      width = words ? std::min(COLUMNS, source.size - column) : 0;
      for (i64 at = 0; at < width; at += TILE) {
        source.pack_panel(packed + at * chunk, column + at, TILE, word, words);
        round_tile(packed + at * chunk, units + at, (std::min(TILE, width - at) + LANES - 1) / LANES);
      }
    }

    template <int V = VECTORS>
    INLINE void round_tile(float* tile, float* tile_units, int vectors) const {
      if constexpr (V > 1)
        if (vectors < V) return round_tile<V - 1>(tile, tile_units, vectors);
      Vec totals[2][V], scales[V];
      for (auto& half : totals) std::fill_n(half, V, splat(LEAST_SQUARES));
      for (const float* row = tile; row < tile + words * TILE; row += TILE)
        UNROLLED for (int i = 0; i < V; i++) {
          const Vec pairs = load(row + i * LANES);
          totals[0][i] += first(pairs) * first(pairs), totals[1][i] += second(pairs) * second(pairs);
        }
      UNROLLED for (int i = 0; i < V; i++) {
        for (int lane = 0; lane < LANES; lane++)
          tile_units[i * LANES + lane] = std::sqrt(totals[0][i][lane] + totals[1][i][lane]) / LENGTH;
        scales[i] = 1 / load(tile_units + i * LANES);
      }
      for (float* row = tile; row < tile + words * TILE; row += TILE)
        UNROLLED for (int i = 0; i < V; i++) store(row + i * LANES, rounded(load(row + i * LANES), scales[i]));
    }

    // sums[STRIP, COLUMNS] (+)= left[row:] @ this
    __attribute__((noinline)) void multiply(float* sums, bool add, const Rows& left, i64 row) const {
      const float* row_units = left.units + word / chunk * left.height + row;
      for (i64 at = 0; at < width; at += TILE)
        for (i64 done = 0; done < STRIP && row + done < left.source.size; done += ROWS)
          multiply_tile(sums + done * COLUMNS + at, add, left.packed + (row + done) * left.padded + word, left.padded,
                        row_units + done, at);
    }

    template <int V = VECTORS>
    INLINE void multiply_tile(float* sums, bool add, const float* rows, i64 stride, const float* row_units,
                              i64 column) const {
      if constexpr (V > 1)
        if (width - column <= (V - 1) * LANES) return multiply_tile<V - 1>(sums, add, rows, stride, row_units, column);
      Ints tile[ROWS * V] = {};
      const float* right = packed + column * chunk;
#pragma GCC unroll 2
      for (const float* end = rows + words; rows < end; rows++, right += TILE) {
        UNROLLED for (int i = 0; i < ROWS * V; i++)
          multiply_add(tile[i], (Ints)(*reinterpret_cast<const Word*>(rows + i / V * stride) + Words{}),
                       (Ints)load(right + i % V * LANES));
      }
      UNROLLED for (int i = 0; i < ROWS * V; i++) {
        float* place = sums + i / V * COLUMNS + i % V * LANES;
        const Vec product = __builtin_convertvector(tile[i], Vec) * load(units + column + i % V * LANES);
        store(place, product * row_units[i / V] + (add ? load(place) : Vec{}));
      }
    }
  };
};
