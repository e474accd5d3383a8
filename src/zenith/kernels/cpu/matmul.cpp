// out (+)= left @ right + extra_left @ extra_right, for operands in either order in memory.
//
// The second product is LoRA's, which a library would add in a pass of its own over the output. A thread
// packs a panel of the right operand into its second-level cache and streams the left one past it, so weights
// need no packed copy. Each sum is taken by one thread in order: a row's result depends on no other row.
#include <atomic>

#include "few_rows.h"

#if defined(BF16_AS_INTEGERS)
#include "q8_rows.h"
#include "strassen.h"
template <class T>
using Way = std::conditional_t<std::is_same_v<T, bf16>, Integers, Direct<T>>;
#else
template <class T>
using Way = Direct<T>;
#endif

namespace {

constexpr i64 BAND = 128;               // the most strips that pass one packed panel
constexpr i64 SHORTEST = 8;             // the fewest strips in a stretch, unless threads would idle
constexpr i64 PARALLEL_FROM = 1 << 16;  // multiply-adds

template <class T>
using Source = typename Way<T>::Source;

// Returns how many words of a panel are packed at a time. All chunks but the last have that many.
template <class T>
i64 chunk_of(const Source<T>& operand) {
  const i64 chunks = (operand.words() + Way<T>::MOST_WORDS - 1) / Way<T>::MOST_WORDS;
  return chunks ? round_up((operand.words() + chunks - 1) / chunks, LANES) : 0;
}

template <class T>
struct Output {
  void* data;
  i64 stride;
  bool is_f32, add;

  // A strip's rows lie too far apart for the processor to foresee them.
  INLINE void prefetch(i64 top, i64 column) const {
    const i64 bytes = is_f32 ? sizeof(float) : sizeof(T);
    for (i64 row = top; row < top + STRIP; row++)
      for (i64 at = 0; at < Way<T>::COLUMNS * bytes; at += 64)
        __builtin_prefetch(static_cast<char*>(data) + (row * stride + column) * bytes + at, 1);
  }

  INLINE void put(i64 top, i64 column, const float* sums, i64 sums_stride, i64 rows, i64 columns) const {
    auto put_as = [&](auto* out) LAMBDA_INLINE {
      out += top * stride + column;
      for (i64 row = 0; row < rows; row++, out += stride, sums += sums_stride)
        along(columns, [&](i64 at, int n) LAMBDA_INLINE {
          store(out + at, add ? load(sums + at) + load(out + at, n) : load(sums + at), n);
        });
    };
    is_f32 ? put_as(static_cast<float*>(data)) : put_as(static_cast<T*>(data));
  }
};

struct Stretch {
  i64 panel, first, count;  // `first` and `count` are in strips
};

// Hands out the strips of all panels, band by band and panel by panel. Stretches shorten towards the end, so
// that cores of unequal speed finish together.
struct Stretches {
  const i64 panels, strips;
  std::atomic<i64> taken{0};

  Stretch next() {
    const i64 total = panels * strips, threads = team_size();
    const i64 shortest = std::min(SHORTEST, (total + threads - 1) / threads);
    for (i64 at = taken; at < total;) {
      const i64 top = at / (panels * BAND) * BAND, height = std::min(BAND, strips - top);
      const i64 panel = (at - top * panels) / height, done = (at - top * panels) % height;
      const i64 count = std::min(height - done, std::max(shortest, (total - at) / threads));
      if (taken.compare_exchange_weak(at, at + count)) return {panel, top + done, count};
    }
    return {};
  }
};

// Dequantises a panel just before it is packed, so that only the blocks come from memory. The results are
// those of the dequantised matrix, bit for bit.
template <class T>
struct Expanding {
  using Rows = typename Way<T>::Rows;
  static constexpr i64 COLUMNS = Way<T>::COLUMNS;

  struct Panel {
    const Parts source;
    const i64 chunk;
    const i64 stride = source.depth + 64 / sizeof(T);  // a line more spreads the cache's sets
    Scratch<T> rows{COLUMNS * stride};
    typename Way<T>::Panel expanded{{rows, COLUMNS, stride, source.depth, 1}, chunk};

    void pack(i64 column, i64 word) {
      for (i64 row = 0; word == 0 && row < COLUMNS; row++) {
        const auto [type, blocks] = source.row(std::min(column + row, source.size - 1));  // the last one repeats
        expand_row(type, blocks, rows + row * stride, source.depth);
      }
      expanded.pack(0, word);
    }

    void multiply(float* sums, bool add, const Rows& left, i64 row) const { expanded.multiply(sums, add, left, row); }
  };
};

template <class Main, class T, class Right>
void multiply(Output<T> out, Source<T> a, Right b, Source<T> extra_a, Source<T> extra_b) {
  constexpr i64 COLUMNS = Way<T>::COLUMNS;
  const i64 chunk = chunk_of<T>(a), extra_chunk = round_up(extra_a.words(), LANES);
  if constexpr (std::is_same_v<Way<T>, Direct<T>>)
    if (const FewRows<T> few{a, extra_a, extra_b, chunk}; few.pays(b)) return few.multiply(out, b);
  const typename Main::Rows left{a, chunk};
  const typename Way<T>::Rows extra_left{extra_a, extra_chunk};
  const i64 rows = a.size, columns = b.size;
  const bool is_chunked = chunk < a.words();
  Stretches stretches{(columns + COLUMNS - 1) / COLUMNS, (rows + STRIP - 1) / STRIP};
  PARALLEL(rows * columns * b.depth > PARALLEL_FROM) {
    left.pack();
    extra_left.pack();
    typename Main::Panel panel{b, chunk};
    typename Way<T>::Panel extra_panel{extra_b, extra_chunk};
    Scratch<float> partial_sums((is_chunked ? BAND : 1) * STRIP * COLUMNS);
    for (Stretch stretch; (stretch = stretches.next()).count;) {
      const i64 column = stretch.panel * COLUMNS, top = stretch.first * STRIP;
      if (extra_chunk) extra_panel.pack(column, 0);
      for (i64 word = 0; word < a.words(); word += chunk) {
        panel.pack(column, word);
        for (i64 row = top; row < top + stretch.count * STRIP; row += STRIP) {
          float* sums = partial_sums + (is_chunked ? (row - top) * COLUMNS : 0);
          const bool is_last = word + chunk >= a.words();
          if (is_last) out.prefetch(row, column);
          panel.multiply(sums, word > 0, left, row);
          if (!is_last) continue;
          if (extra_chunk) extra_panel.multiply(sums, true, extra_left, row);
          out.put(row, column, sums, COLUMNS, std::min(STRIP, rows - row), std::min(COLUMNS, columns - column));
        }
      }
    }
  };
}

template <class T>
void matmul(Output<T> out, Source<T> a, Source<T> b, Source<T> extra_a, Source<T> extra_b) {
#if defined(BF16_AS_INTEGERS)
  if constexpr (std::is_same_v<T, bf16>)
    if (Strassen::pays(a, b)) return multiply<Strassen>(out, a, b, extra_a, extra_b);
#endif
  multiply<Way<T>>(out, a, b, extra_a, extra_b);
}

template <class T>
void matmul_blocks(Output<T> out, Source<T> a, Parts b, Source<T> extra_a, Source<T> extra_b) {
#if defined(BF16_AS_INTEGERS)
  if constexpr (std::is_same_v<T, bf16>)
    if (const Q8Rows rows{static_cast<bf16*>(out.data), a, extra_a, extra_b, b}; rows.applies()) return rows.multiply();
#endif
  multiply<Expanding<T>>(out, a, b, extra_a, extra_b);
}

}  // namespace

#define OPERAND(x) const T *x, i64 x##_size, i64 x##_stride, i64 x##_depth, i64 x##_depth_stride
#define READ(x) Source<T>{x, x##_size, x##_stride, x##_depth, x##_depth_stride}

EXPORT(matmul, (void* out, i64 out_stride, i64 out_is_f32, i64 add, OPERAND(a), OPERAND(b), OPERAND(c), OPERAND(d)),
       (Output<T>{out, out_stride, out_is_f32 != 0, add != 0}, READ(a), READ(b), READ(c), READ(d)))
EXPORT(matmul_blocks, (T * out, OPERAND(a), const Part* parts, i64 rows, OPERAND(c), OPERAND(d)),
       (Output<T>{out, rows, false, false}, READ(a), Parts{parts, rows, a_depth}, READ(c), READ(d)))
