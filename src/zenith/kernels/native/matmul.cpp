// out (+)= left @ right + extra_left @ extra_right, for operands in either order in memory.
//
// The second product is LoRA's, which a library would add in a pass of its own over the output. A thread
// packs a panel of the right operand into its second-level cache and streams the left one past it, so weights
// need no packed copy. Each sum is taken by one thread in order: a row's result depends on no other row.
#include <omp.h>

#include "direct.h"

#if defined(BF16_AS_INTEGERS)
#include "integers.h"
template <class T>
using Way = std::conditional_t<std::is_same_v<T, bf16>, Integers, Direct<T>>;
#else
template <class T>
using Way = Direct<T>;
#endif

namespace {

constexpr i64 BAND = 128 * STRIP;       // rows that pass one packed panel
constexpr i64 PARALLEL_FROM = 1 << 16;  // multiply-adds

template <class T>
using Source = typename Way<T>::Source;

// The words of a panel that are packed at a time: as many in each chunk, but for the last.
template <class T>
i64 chunk_of(const Source<T>& operand) {
  const i64 chunks = (operand.words() + Way<T>::MOST_WORDS - 1) / Way<T>::MOST_WORDS;
  return chunks ? round_up((operand.words() + chunks - 1) / chunks, LANES) : 0;
}

template <i64 COLUMNS, class Out>
INLINE void store_strip(Out* out, i64 stride, bool add, const float* sums, i64 rows, i64 columns) {
  for (i64 row = 0; row < rows; row++, out += stride, sums += COLUMNS)
    along(columns, [&](i64 at, int n) LAMBDA_INLINE {
      store(out + at, add ? load(sums + at) + load(out + at, n) : load(sums + at), n);
    });
}

template <class T, class Out>
void multiply(Out* out, i64 out_stride, bool add, Source<T> a, Source<T> b, Source<T> extra_a, Source<T> extra_b) {
  constexpr i64 COLUMNS = Way<T>::COLUMNS;
  const i64 chunk = chunk_of<T>(a), extra_chunk = round_up(extra_a.words(), LANES);
  const typename Way<T>::Rows left{a, chunk}, extra_left{extra_a, extra_chunk};
  const i64 rows = a.size, columns = b.size;
  const i64 panels = (columns + COLUMNS - 1) / COLUMNS, strips = (rows + STRIP - 1) / STRIP;
  const bool is_chunked = chunk < a.words();
#pragma omp parallel if (rows * columns * b.depth > PARALLEL_FROM)
  {
    left.pack();
    extra_left.pack();
    typename Way<T>::Panel panel{b, chunk}, extra_panel{extra_b, extra_chunk};
    Scratch<float> partial_sums((is_chunked ? BAND : STRIP) * COLUMNS);
    // The strips of all panels are numbered band by band and panel by panel. A thread takes an equal stretch.
    const i64 threads = omp_get_num_threads(), thread = omp_get_thread_num();
    const i64 end = panels * strips * (thread + 1) / threads;
    for (i64 unit = panels * strips * thread / threads, count; unit < end; unit += count) {
      const i64 band = unit / (panels * BAND / STRIP), in_band = unit % (panels * BAND / STRIP);
      const i64 band_strips = std::min(BAND / STRIP, strips - band * BAND / STRIP);
      const i64 column = in_band / band_strips * COLUMNS, top = band * BAND + in_band % band_strips * STRIP;
      count = std::min(end - unit, band_strips - in_band % band_strips);
      if (extra_chunk) extra_panel.pack(column, 0);
      for (i64 word = 0; word < a.words(); word += chunk) {
        panel.pack(column, word);
        for (i64 row = top; row < top + count * STRIP; row += STRIP) {
          float* sums = partial_sums + (is_chunked ? (row - top) * COLUMNS : 0);
          panel.multiply(sums, word > 0, left, row);
          if (word + chunk < a.words()) continue;
          if (extra_chunk) extra_panel.multiply(sums, true, extra_left, row);
          store_strip<COLUMNS>(out + row * out_stride + column, out_stride, add, sums, std::min(STRIP, rows - row),
                               std::min(COLUMNS, columns - column));
        }
      }
    }
  }
}

template <class T>
void matmul(void* out, i64 stride, bool out_is_f32, bool add, Source<T> a, Source<T> b, Source<T> c, Source<T> d) {
  if (out_is_f32) multiply<T>(static_cast<float*>(out), stride, add, a, b, c, d);
  else multiply<T>(static_cast<T*>(out), stride, add, a, b, c, d);
}

}  // namespace

#define OPERAND(x) const T *x, i64 x##_size, i64 x##_stride, i64 x##_depth, i64 x##_depth_stride
#define READ(x) Source<T>{x, x##_size, x##_stride, x##_depth, x##_depth_stride}

EXPORT(matmul, (void* out, i64 out_stride, i64 out_is_f32, i64 add, OPERAND(a), OPERAND(b), OPERAND(c), OPERAND(d)),
       <T>(out, out_stride, out_is_f32, add, READ(a), READ(b), READ(c), READ(d)))
