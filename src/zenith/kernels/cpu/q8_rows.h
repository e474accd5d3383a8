// Multiplies a few rows of bf16 by Q8_0 matrices through 16-bit integers, with nothing dequantised or packed.
//
// Each token is scaled to fill 16 bits, which rounds it less than integers.h does. A block's products add up
// exactly, and its scale is applied once. A token's result depends on no other token.
#pragma once

#include "integer_tile.h"
#include "operand.h"
#include "quantized.h"

struct Q8Rows {
  using Source = Operand<bf16, 2>;
  static constexpr i64 TYPE = 8, WEIGHTS = 32, BYTES = 34;
#if defined(__AVX512VNNI__)
  static constexpr i64 MOST_TOKENS = 16;  // with more, packing the matrix pays
#else
  static constexpr i64 MOST_TOKENS = 64;
#endif
  static constexpr int GROUP = 8;         // tokens that share one reading of a block
  static constexpr int BAND = 32;         // rows that stay in the cache while the groups pass
  static constexpr int WORDS = WEIGHTS / 2, VECTORS = WORDS / LANES;

  bf16* const out;
  const Source x, narrow, b;  // it adds narrow @ b.T, which is LoRA's
  const Parts parts;

  bool applies() const {
    i64 rows = 0;
    for (const Part* part = parts.first; rows < parts.size; rows += part++->rows())
      if (part->type != TYPE) return false;
    return x.size <= MOST_TOKENS && x.depth_stride == 1 && narrow.depth_stride == 1 && b.depth_stride == 1;
  }

  void multiply() const {
    PARALLEL(parts.size * parts.depth > 1 << 15) {
      // Each thread rounds the tokens for itself, which is sooner done than waited for.
      Scratch<float> words(round_up(x.size, GROUP) * x.words());
      float units[MOST_TOKENS];
      for (i64 token = 0; token < x.size; token++) units[token] = round_token(words, token);
      SHARED_FOR(band, (parts.size + BAND - 1) / BAND, guided) {
        const i64 top = band * BAND, height = std::min<i64>(BAND, parts.size - top);
        const uint8_t* rows[BAND];
        for (i64 row = 0; row < height; row++) rows[row] = parts.row(top + row).blocks;
        for (i64 first = 0; first < x.size; first += GROUP)
          multiply_band(rows, top, height, first, words + first * x.words(), units + first);
      }
    };
  }

 private:
  // Writes it among its group as [block, token, WORDS]. Returns the value that the integer 1 stands for.
  float round_token(float* words, i64 token) const {
    const float* pairs = reinterpret_cast<const float*>(x.data + token * x.stride);
    const Measure measure = measured(pairs, x.words());
    const float peak = largest(measure.peaks()), squares = sum(measure.squares());
    const float unit = squares == squares ? std::max(peak, LEAST) / LENGTH : squares;  // a NaN stays one
    words += token / GROUP * GROUP * x.words() + token % GROUP * WORDS;
    for (i64 at = 0; at < x.words(); at += LANES)
      store(words + at / WORDS * GROUP * WORDS + at % WORDS, rounded(load(pairs + at), splat(1 / unit)));
    return unit;
  }

  static INLINE Words widened(const uint8_t* codes) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    return (Words)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i*)codes));
#else
    int8_t __attribute__((vector_size(2 * LANES))) bytes;
    std::memcpy(&bytes, codes, sizeof bytes);
    return (Words) __builtin_convertvector(bytes, Shorts);
#endif
  }

  static INLINE Words products(Words codes, const float* words) {
#if defined(__AVX512F__)
    return (Words)_mm512_madd_epi16((__m512i)codes, (__m512i)load(words));
#elif defined(__AVX2__)
    return (Words)_mm256_madd_epi16((__m256i)codes, (__m256i)load(words));
#else
    return (Words)_mm_madd_epi16((__m128i)codes, (__m128i)load(words));
#endif
  }

  template <int TOKENS = GROUP>
  __attribute__((noinline)) void multiply_band(const uint8_t* const* rows, i64 top, i64 height, i64 first,
                                               const float* group, const float* units) const {
    if constexpr (TOKENS > 1)
      if (x.size - first < TOKENS) return multiply_band<TOKENS - 1>(rows, top, height, first, group, units);
    float results[TOKENS][BAND];
    const float* const end = group + GROUP * x.words();
    for (i64 row = 0; row < height; row++) {
      Vec sums[TOKENS] = {};
      const uint8_t* block = rows[row];
      for (const float* words = group; words < end; words += GROUP * WORDS, block += BYTES) {
        __builtin_prefetch(block + AHEAD);
        const Vec scale = splat_half(block);
        Words codes[VECTORS];
        UNROLLED for (int i = 0; i < VECTORS; i++) codes[i] = widened(block + 2 + i * 2 * LANES);
        UNROLLED for (int n = 0; n < TOKENS; n++) {
          Words total = {};
          UNROLLED for (int i = 0; i < VECTORS; i++) total += products(codes[i], words + n * WORDS + i * LANES);
          sums[n] += as_floats(total) * scale;
        }
      }
      UNROLLED for (int n = 0; n < TOKENS; n++) sums[n] *= units[n];
      along(b.depth, [&](i64 at, int lanes) LAMBDA_INLINE {
        const Vec factors = load(b.data + (top + row) * b.stride + at, lanes);
        UNROLLED for (int n = 0; n < TOKENS; n++)
          sums[n] += factors * load(narrow.data + (first + n) * narrow.stride + at, lanes);
      });
      UNROLLED for (int n = 0; n < TOKENS; n++) results[n][row] = sum(sums[n]);
    }
    for (int n = 0; n < TOKENS; n++)
      along(height, [&](i64 at, int lanes) LAMBDA_INLINE {
        store(out + (first + n) * parts.size + top + at, load(results[n] + at, lanes), lanes);
      });
  }
};
