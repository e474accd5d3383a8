// Multiplies a few rows by a large matrix, with the roles of the two turned round.
//
// The few rows are packed along the lanes, and the matrix is read where it lies, so that its way from memory
// overlaps the arithmetic. The sums are taken in direct.h's order, and equal its own bit for bit.
#pragma once

#include "direct.h"
#include "quantized.h"

template <class T>
struct FewRows {
  using Source = typename Direct<T>::Source;
  static constexpr int PER = Direct<T>::PER, VECTORS = 2, TOKENS = VECTORS * LANES;
  static constexpr int ROWS = LANES / 2;  // of the matrix, in a tile
  static constexpr i64 MOST_TOKENS = LANES == 16 ? 128 : 32;  // with more, packing the matrix pays

  const Source x, narrow, b;  // it adds narrow @ b.T, which is LoRA's
  const i64 chunk;

  template <class Matrix>
  bool pays(const Matrix& matrix) const {
    const bool is_few = x.size <= MOST_TOKENS && x.size <= matrix.size && x.depth;
    return is_few && is_readable(matrix) && (!b.depth || is_readable(b));
  }

  template <class Output, class Matrix>
  void multiply(const Output& out, const Matrix& matrix) const {
    PARALLEL(matrix.size * matrix.depth > 1 << 15) {
      // Each thread packs the tokens for itself, which is sooner done than waited for.
      const Packed tokens{x}, narrow_tokens{narrow};
      Scratch<T> expanded(LANES * matrix.depth);
      SHARED_FOR(band, (matrix.size + LANES - 1) / LANES, guided) {
        const i64 top = band * LANES, height = std::min<i64>(LANES, matrix.size - top);
        const float *rows[LANES], *b_rows[LANES];
        for (i64 row = 0; row < LANES; row++) {
          const i64 at = top + std::min(row, height - 1);  // the last one repeats
          rows[row] = words_of(matrix, at, expanded + row * matrix.depth);
          b_rows[row] = words_of(b, at, nullptr);
        }
        auto ahead = static_cast<const char*>(start_of(matrix, std::min(top + LANES, matrix.size - 1)));
        for (i64 first = 0; first < x.size; first += TOKENS) {
          alignas(64) float sums[LANES * TOKENS];
          for (i64 word = 0; word < x.words(); word += chunk)
            tokens.multiply(sums, word > 0, rows, first, word, std::min(chunk, x.words() - word), ahead);
          if (b.depth) narrow_tokens.multiply(sums, true, b_rows, first, 0, b.words(), ahead);
          for (i64 token = first; token < std::min(first + TOKENS, x.size); token += LANES) {
            Vec square[LANES];
            UNROLLED for (int row = 0; row < LANES; row++) square[row] = load(sums + row * TOKENS + token - first);
            transpose(square);
            out.put(token, top, reinterpret_cast<float*>(square), LANES, std::min<i64>(LANES, x.size - token), height);
          }
        }
      }
    };
  }

 private:
  static bool is_readable(const Source& matrix) { return matrix.is_rows_of_words(); }
  static bool is_readable(const Parts& matrix) { return sizeof(T) * PER == 4 && matrix.depth % PER == 0; }

  static const void* start_of(const Source& matrix, i64 row) { return matrix.data + row * matrix.stride; }
  static const void* start_of(const Parts& matrix, i64 row) { return matrix.row(row).blocks; }

  static const float* words_of(const Source& matrix, i64 row, T*) {
    return static_cast<const float*>(start_of(matrix, row));
  }

  static const float* words_of(const Parts& matrix, i64 row, T* scratch) {
    const auto [type, blocks] = matrix.row(row);
    if (std::is_same_v<T, bf16> && type == BF16_TYPE) return reinterpret_cast<const float*>(blocks);
    expand_row(type, blocks, scratch, matrix.depth);
    return reinterpret_cast<const float*>(scratch);
  }

  struct Packed {
    const i64 size, padded;
    Scratch<float> words{round_up(size, TOKENS) * padded};  // group after group, each [padded, TOKENS]

    Packed(const Source& source) : size(source.size), padded(round_up(source.words(), LANES)) {
      for (i64 first = 0; first < size; first += TOKENS)
        source.pack_panel(words + first * padded, first, TOKENS, 0, source.words());
    }

    // sums[LANES, TOKENS] (+)= rows @ the group of tokens at `first`. Meanwhile it fetches from `ahead` on.
    template <int V = VECTORS>
    __attribute__((noinline)) void multiply(float* sums, bool add, const float* const* rows, i64 first, i64 word,
                                            i64 count, const char*& ahead) const {
      if constexpr (V > 1)
        if (size - first <= LANES) return multiply<1>(sums, add, rows, first, word, count, ahead);
      const char* next = ahead;
      const i64 step = first ? 0 : ROWS * sizeof(Word);
      auto fetch = [&]() LAMBDA_INLINE { __builtin_prefetch(next += step, 0, 2); };
      for (int done = 0; done < LANES; done += ROWS) {
        const float* starts[ROWS];
        UNROLLED for (int r = 0; r < ROWS; r++) starts[r] = rows[done + r] + word;
        multiply_tile<PER, ROWS, V>(sums + done * TOKENS, add, starts, 1, words + first * padded + word * TOKENS,
                                    TOKENS, count, fetch);
      }
      ahead = next;
    }
  };
};
