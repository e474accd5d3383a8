// out (+)= left @ right + extra_left @ extra_right, for operands in either order in memory.
//
// The second product is LoRA's, which a library would add in a pass of its own over the output. A thread
// packs a panel of the right operand into its second-level cache and streams the left one past it, so weights
// need no packed copy. Each sum is taken by one thread in order: a row's result depends on no other row.
#include <omp.h>

#include "tile.h"

namespace {

constexpr i64 STRIP = 2 * TILE_ROWS;   // rows; the unit of work
constexpr i64 BAND = 128 * STRIP;      // rows that pass one packed panel
constexpr i64 MOST_DEPTH = 1536;       // words of a panel that are packed at a time
constexpr i64 PARALLEL_FROM = 1 << 16; // multiply-adds

// A matrix by its contracted axis (depth) and its other one. One of the two strides is 1.
template <class T>
struct Operand {
  static constexpr int PER = PER_WORD<T>;
  const T* data;
  i64 size, stride, depth, depth_stride;

  i64 words() const { return (depth + PER - 1) / PER; }

  // LANES x LANES words from (first, word) on, zero past the edges, with the words along the lanes or not.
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
        if (WHOLE) __builtin_prefetch(corner + i * stride + 4 * LANES * PER);
      }
    } else {
      UNROLLED for (int i = 0; i < LANES; i++) {
        Vec rows[PER] = {};
        UNROLLED for (int j = 0; j < PER; j++) {
          const T* row = corner + (i * PER + j) * depth_stride;
          if (WHOLE || i * PER + j < deep) rows[j] = load(row, WHOLE ? LANES : count);
          if (WHOLE) __builtin_prefetch(row + LANES * PER * depth_stride);
        }
        square[i] = interleave(rows);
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

  // As a right operand: [words, TILE_COLUMNS].
  void pack_panel(float* to, i64 first, i64 word, i64 words) const {
    for (i64 at = 0; at < words; at += LANES)
      for (i64 column = 0; column < std::min<i64>(TILE_COLUMNS, size - first); column += LANES)
        pack(to + at * TILE_COLUMNS + column, TILE_COLUMNS, first + column, word + at, false);
  }
};

// A left operand as rows of words: the caller's own memory where that will do.
template <class T>
struct Rows {
  const Operand<T> source;
  const bool in_place = sizeof(T) * PER_WORD<T> == 4 && source.depth_stride == 1 && source.depth % PER_WORD<T> == 0;
  const i64 words = source.words(), padded = round_up(words, LANES) + LANES;  // + LANES spreads cache sets
  Scratch<float> packed{in_place ? 0 : round_up(source.size, LANES) * padded};

  void pack() const {
    if (in_place) return;
    constexpr i64 GROUP = 4 * LANES;
#pragma omp for collapse(2)
    for (i64 group = 0; group < source.size; group += GROUP)
      for (i64 word = 0; word < words; word += LANES)
        for (i64 row = group; row < std::min(group + GROUP, source.size); row += LANES)
          source.pack(packed + row * padded + word, padded, row, word, true);
  }

  // Past the end it repeats the last row, whose extra results are never stored.
  const float* at(i64 row) const {
    row = std::min(row, source.size - 1);
    return in_place ? reinterpret_cast<const float*>(source.data + row * source.stride) : packed + row * padded;
  }
};

// A narrow panel gets a taller tile, to keep as many sums in flight.
template <class T, int VECTORS = TILE_VECTORS>
__attribute__((noinline)) void multiply_strip(float* sums, bool add, const Rows<T>& left, i64 row, i64 word,
                                              const float* panel, i64 words, int vectors) {
  if constexpr (VECTORS > 1)
    if (vectors < VECTORS) return multiply_strip<T, VECTORS - 1>(sums, add, left, row, word, panel, words, vectors);
  constexpr int ROWS = 2 * VECTORS <= TILE_VECTORS ? STRIP : TILE_ROWS;
  for (i64 done = 0; done < STRIP && row + done < left.source.size; done += ROWS) {
    const float* starts[ROWS];
    UNROLLED for (int r = 0; r < ROWS; r++) starts[r] = left.at(row + done + r) + word;
    multiply_tile<PER_WORD<T>, ROWS, VECTORS>(sums + done * TILE_COLUMNS, add, starts, 1, panel, TILE_COLUMNS, words);
  }
}

template <class Out>
INLINE void store_strip(Out* out, i64 stride, bool add, const float* sums, i64 rows, i64 columns) {
  for (i64 row = 0; row < rows; row++, out += stride, sums += TILE_COLUMNS)
    along(columns, [&](i64 at, int n) LAMBDA_INLINE {
      store(out + at, add ? load(sums + at) + load(out + at, n) : load(sums + at), n);
    });
}

template <class T, class Out>
void multiply(Out* out, i64 out_stride, bool add, Operand<T> left_operand, Operand<T> right,
              Operand<T> extra_left_operand, Operand<T> extra_right) {
  const Rows<T> left{left_operand}, extra_left{extra_left_operand};
  const i64 rows = left_operand.size, columns = right.size;
  const i64 panels = (columns + TILE_COLUMNS - 1) / TILE_COLUMNS, strips = (rows + STRIP - 1) / STRIP;
  const i64 chunks = (left.words + MOST_DEPTH - 1) / MOST_DEPTH;
  const i64 chunk = round_up((left.words + chunks - 1) / chunks, LANES);
#pragma omp parallel if (rows * columns * right.depth > PARALLEL_FROM)
  {
    left.pack();
    extra_left.pack();
    Scratch<float> panel(chunk * TILE_COLUMNS), extra_panel(round_up(extra_left.words, LANES) * TILE_COLUMNS);
    Scratch<float> partial_sums((chunks > 1 ? BAND : STRIP) * TILE_COLUMNS);
    // The strips of all panels are numbered band by band and panel by panel. A thread takes an equal stretch.
    const i64 threads = omp_get_num_threads(), thread = omp_get_thread_num();
    const i64 end = panels * strips * (thread + 1) / threads;
    for (i64 unit = panels * strips * thread / threads, count; unit < end; unit += count) {
      const i64 band = unit / (panels * BAND / STRIP), in_band = unit % (panels * BAND / STRIP);
      const i64 band_strips = std::min(BAND / STRIP, strips - band * BAND / STRIP);
      const i64 column = in_band / band_strips * TILE_COLUMNS, top = band * BAND + in_band % band_strips * STRIP;
      const i64 width = std::min<i64>(TILE_COLUMNS, columns - column);
      const int vectors = (width + LANES - 1) / LANES;
      count = std::min(end - unit, band_strips - in_band % band_strips);
      extra_right.pack_panel(extra_panel, column, 0, extra_left.words);
      for (i64 word = 0; word < left.words; word += chunk) {
        const i64 words = std::min(chunk, left.words - word);
        right.pack_panel(panel, column, word, words);
        for (i64 row = top; row < top + count * STRIP; row += STRIP) {
          float* sums = partial_sums + (chunks > 1 ? (row - top) * TILE_COLUMNS : 0);
          Out* corner = out + row * out_stride + column;
          multiply_strip(sums, word > 0, left, row, word, panel, words, vectors);
          if (word + words < left.words) continue;
          if (extra_left.words) multiply_strip(sums, true, extra_left, row, 0, extra_panel, extra_left.words, vectors);
          store_strip(corner, out_stride, add, sums, std::min(STRIP, rows - row), width);
        }
      }
    }
  }
}

template <class T>
void matmul(void* out, i64 out_stride, bool out_is_f32, bool add, Operand<T> left, Operand<T> right,
            Operand<T> extra_left, Operand<T> extra_right) {
  if (out_is_f32) multiply(static_cast<float*>(out), out_stride, add, left, right, extra_left, extra_right);
  else multiply(static_cast<T*>(out), out_stride, add, left, right, extra_left, extra_right);
}

}  // namespace

#define OPERAND(x) const T *x, i64 x##_size, i64 x##_stride, i64 x##_depth, i64 x##_depth_stride
#define READ(x) Operand<T>{x, x##_size, x##_stride, x##_depth, x##_depth_stride}

EXPORT(matmul, (void* out, i64 out_stride, i64 out_is_f32, i64 add, OPERAND(a), OPERAND(b), OPERAND(c), OPERAND(d)),
       (out, out_stride, out_is_f32, add, READ(a), READ(b), READ(c), READ(d)))
