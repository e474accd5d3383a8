// Causal attention over packed samples, a block of queries against a block of keys at a time.
//
// Only each query's log-sum-exp is kept for the backward pass, so memory is linear in length. Scores are
// held as [key, query]: with queries along the lanes, a softmax needs no sum across a vector. Every result
// is summed by one thread in a fixed order, so it does not depend on the number of threads.
#include <vector>

#include "tile.h"

namespace {

constexpr int BLOCK = 64;  // queries, and keys
constexpr int VECTORS = BLOCK / LANES;
constexpr float HIDDEN = -1e30f;  // the score of a key that a query may not see

constexpr int STRIP = 2 * TILE_ROWS;  // keys whose scores the backward pass holds at a time
constexpr int SEGMENT = 8;            // blocks of queries, and of keys, in a task of the backward pass

// A softmax weight from its logarithm to base 2. One that is about to be rounded to bf16 needs only a cubic.
template <int PER>
INLINE Vec two_to_the(Vec x) {
#if defined(__AVX512BF16__)
  if constexpr (PER == 2) {
    const Vec fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    const Vec cubic = ((fraction * 0.07802452f + 0.22606716f) * fraction + 0.69583354f) * fraction + 0.99992522f;
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-100), _CMP_NLT_UQ), cubic, x);
  }
#endif
  return exponential(x * float(M_LN2));
}

template <class T>
struct Heads {  // [token, head, size], with tokens `stride` elements apart
  T* data;
  i64 stride, size;
  T* at(i64 token, i64 head) const { return data + token * stride + head * size; }
};

struct Block {
  i64 token;     // its first, in the micro-batch
  i64 position;  // the same, within its sample
  i64 count;     // BLOCK, but at the end of a sample
};

// The queries of blocks [first, end) with the keys of the SEGMENT blocks from first_key on.
struct Meeting {
  i64 first, end, first_key;
};

struct Layout {
  std::vector<Block> blocks;
  i64 heads, kv_heads, size, padded, window;
  float scale, log2_scale;

  Layout(const i64* bounds, i64 samples, i64 heads, i64 kv_heads, i64 size, i64 window, double scale)
      : heads(heads), kv_heads(kv_heads), size(size), padded(round_up(size, TILE_COLUMNS)), window(window),
        scale(scale), log2_scale(scale * M_LOG2E) {
    for (i64 sample = 0; sample < samples; sample++)
      for (i64 token = bounds[sample]; token < bounds[sample + 1]; token += BLOCK)
        blocks.push_back({token, token - bounds[sample], std::min<i64>(BLOCK, bounds[sample + 1] - token)});
  }

  i64 count() const { return blocks.size(); }
  i64 kv_head(i64 head) const { return head / (heads / kv_heads); }

  i64 first_visible(i64 queries) const {
    const i64 position = blocks[queries].position;
    return queries - position / BLOCK + std::max<i64>(0, position - window + 1) / BLOCK;
  }

  // In round r each segment of queries meets the keys r segments back. No two meetings of a round share a
  // gradient, so one long sample keeps many threads busy.
  std::vector<std::vector<Meeting>> rounds() const {
    std::vector<std::vector<Meeting>> rounds;
    for (i64 first = 0, end; first < count(); first = end) {
      for (end = first + 1; end < count() && blocks[end].position % (SEGMENT * BLOCK) != 0;) end++;
      for (i64 round = 0, key = first; key + SEGMENT > first_visible(first); round++, key -= SEGMENT) {
        if (round == i64(rounds.size())) rounds.emplace_back();
        rounds[round].push_back({first, end, key});
      }
    }
    return rounds;
  }

  // Hides the keys that lie after a query or beyond its window. The first query is `ahead` of the first key.
  INLINE void mask(float* scores, i64 ahead, i64 rows) const {
    if (ahead >= rows && ahead + BLOCK <= window) return;
    for (i64 key = 0; key < rows; key++)
      for (int at = 0; at < BLOCK; at += LANES) {
        const Ints distance = lane_numbers() + int(ahead + at - key);
        float* score = scores + key * BLOCK + at;
        store(score, (Words)distance < uint32_t(window) ? load(score) : splat(HIDDEN));
      }
  }
};

// One head of one block as an operand, [BLOCK, padded] values with zeros for padding, in three layouts.
template <class T>
struct Packer {
  static constexpr int PER = PER_WORD<T>;
  const Layout& layout;

  i64 words() const { return BLOCK * layout.padded / PER; }

  INLINE Vec fetch(Heads<const T> from, const Block& block, i64 head, i64 row, i64 at) const {
    if (row >= block.count || at >= layout.size) return Vec{};
    const T* values = from.at(block.token + row, head) + at;
    return at + LANES <= layout.size ? load(values) : load(values, layout.size - at);
  }

  // [token, channel words]: a left operand that contracts channels.
  void rows(float* to, Heads<const T> from, const Block& block, i64 head) const {
    for (i64 row = 0; row < BLOCK; row++)
      for (i64 at = 0; at < layout.padded; at += LANES)
        store_operand<PER>(to + row * layout.padded / PER, at, fetch(from, block, head, row, at));
  }

  // [channel words, token]: a right operand that contracts channels.
  void columns(float* to, float* scratch, Heads<const T> from, const Block& block, i64 head) const {
    rows(scratch, from, block, head);
    transpose(to, scratch, BLOCK, layout.padded / PER);
  }

  // [token words, channel]: either operand, contracting tokens.
  void paired(float* to, Heads<const T> from, const Block& block, i64 head) const {
    for (i64 row = 0; row < BLOCK; row += PER)
      for (i64 at = 0; at < layout.padded; at += LANES) {
        Vec values[PER];
        UNROLLED for (int i = 0; i < PER; i++) values[i] = fetch(from, block, head, row + i, at);
        store(to + row / PER * layout.padded + at, interleave(values));
      }
  }

  void unpack(Heads<T> to, const float* from, const Block& block, i64 head, float scale) const {
    for (i64 row = 0; row < block.count; row++)
      along(layout.size, [&](i64 at, int n) LAMBDA_INLINE {
        store(to.at(block.token + row, head) + at, load(from + row * layout.padded + at) * scale, n);
      });
  }
};

// log_sums is [head, block, BLOCK], to base 2.
template <class T>
void attention(Heads<const T> q, Heads<const T> k, Heads<const T> v, Heads<T> out, float* log_sums,
               const Layout& layout) {
  constexpr int PER = PER_WORD<T>;
  const Packer<T> pack{layout};
  const i64 blocks = layout.count(), words = pack.words(), padded = layout.padded;
  const i64 depth = (layout.size + PER - 1) / PER, channels = round_up(layout.size, ROW_MULTIPLE);
  Scratch<float> keys(layout.kv_heads * blocks * words), values(layout.kv_heads * blocks * words);
#pragma omp parallel
  {
#pragma omp for
    for (i64 task = 0; task < layout.kv_heads * blocks; task++) {
      pack.rows(keys + task * words, k, layout.blocks[task % blocks], task / blocks);
      pack.paired(values + task * words, v, layout.blocks[task % blocks], task / blocks);
    }
    Scratch<float> queries(words), scratch(BLOCK * padded), mixed(padded * BLOCK);
    alignas(64) float scores[BLOCK * BLOCK], weights[BLOCK / PER * BLOCK];
#pragma omp for schedule(dynamic)
    for (i64 task = layout.heads * blocks - 1; task >= 0; task--) {
      const i64 head = task / blocks, index = task % blocks, kv = layout.kv_head(head) * blocks;
      pack.columns(queries, scratch, q, layout.blocks[index], head);
      std::fill_n(mixed + 0, padded * BLOCK, 0.f);
      Vec peak[VECTORS], total[VECTORS] = {};
      std::fill_n(peak, VECTORS, splat(HIDDEN / 2));
      for (i64 seen = layout.first_visible(index); seen <= index; seen++) {
        const i64 rows = round_up(layout.blocks[seen].count, ROW_MULTIPLE);
        product<PER, false>(scores, {keys + (kv + seen) * words, padded / PER, 1}, queries, rows, BLOCK, depth);
        layout.mask(scores, (index - seen) * BLOCK, rows);
        Vec top[VECTORS], shrink[VECTORS];
        std::copy_n(peak, VECTORS, top);
        for (i64 key = 0; key < rows; key++)
          UNROLLED for (int i = 0; i < VECTORS; i++) top[i] = larger(top[i], load(scores + key * BLOCK + i * LANES));
        UNROLLED for (int i = 0; i < VECTORS; i++) {
          shrink[i] = exponential((peak[i] - top[i]) * layout.scale);
          total[i] *= shrink[i];
          peak[i] = top[i];
        }
        for (i64 key = 0; key < rows; key += PER)
          UNROLLED for (int i = 0; i < VECTORS; i++) {
            Vec weight[PER];
            UNROLLED for (int j = 0; j < PER; j++) {
              weight[j] = two_to_the<PER>((load(scores + (key + j) * BLOCK + i * LANES) - top[i]) * layout.log2_scale);
              total[i] += weight[j];
            }
            store(weights + key / PER * BLOCK + i * LANES, interleave(weight));
          }
        for (i64 at = 0; at < channels * BLOCK; at += BLOCK)
          UNROLLED for (int i = 0; i < VECTORS; i++) store(mixed + at + i * LANES, load(mixed + at + i * LANES) * shrink[i]);
        product<PER, true>(mixed, {values + (kv + seen) * words, 1, padded}, weights, channels, BLOCK, rows / PER);
      }
      for (int i = 0; i < VECTORS; i++) {
        total[i] = total[i] == 0 ? splat(1) : total[i];  // a lane past the sample's end may see no key
        const Vec inverse = 1 / total[i];
        for (i64 at = i * LANES; at < channels * BLOCK; at += BLOCK) store(mixed + at, load(mixed + at) * inverse);
        for (int lane = 0; lane < LANES; lane++)
          log_sums[task * BLOCK + i * LANES + lane] = peak[i][lane] * layout.log2_scale + std::log2(total[i][lane]);
      }
      transpose(scratch, mixed, padded, BLOCK);
      pack.unpack(out, scratch, layout.blocks[index], head, 1);
    }
  }
}

template <class T>
void attention_backward(Heads<const T> q, Heads<const T> k, Heads<const T> v, Heads<const T> out,
                        Heads<const T> dout, const float* log_sums, Heads<T> dq, Heads<T> dk, Heads<T> dv,
                        const Layout& layout) {
  constexpr int PER = PER_WORD<T>;
  const Packer<T> pack{layout};
  const i64 blocks = layout.count(), words = pack.words(), padded = layout.padded, floats = BLOCK * padded;
  const i64 depth = (layout.size + PER - 1) / PER, channels = round_up(layout.size, ROW_MULTIPLE);
  const i64 kv_tasks = layout.kv_heads * blocks;
  const auto rounds = layout.rounds();
  Scratch<float> keys(kv_tasks * words), paired_keys(kv_tasks * words), values(kv_tasks * words);
  Scratch<float> dkeys(layout.heads * blocks * floats), dvalues(layout.heads * blocks * floats);  // per query head
  Scratch<float> unfinished(rounds.size() > 1 ? layout.heads * blocks * floats : 0);  // dq, from round to round
#pragma omp parallel
  {
#pragma omp for
    for (i64 task = 0; task < kv_tasks; task++) {
      pack.rows(keys + task * words, k, layout.blocks[task % blocks], task / blocks);
      pack.paired(paired_keys + task * words, k, layout.blocks[task % blocks], task / blocks);
      pack.rows(values + task * words, v, layout.blocks[task % blocks], task / blocks);
    }
    Scratch<float> queries(words), paired_queries(words), douts(words), paired_douts(words);
    Scratch<float> scratch(floats), finished_at_once(floats);
    alignas(64) float scores[STRIP * BLOCK], dweights[STRIP * BLOCK], log_sum[BLOCK], expected[BLOCK];
    alignas(64) float weights[STRIP * BLOCK / PER], dscores[STRIP * BLOCK / PER], paired_dscores[BLOCK * BLOCK / PER];
    auto meet = [&](i64 head, i64 index, i64 first_key) LAMBDA_INLINE {
      const i64 first_visible = layout.first_visible(index), kv = layout.kv_head(head) * blocks;
      if (first_key + SEGMENT <= first_visible) return;
      const bool starts = index < first_key + SEGMENT, ends = first_key <= first_visible;
      const Block& block = layout.blocks[index];
      pack.columns(queries, scratch, q, block, head);
      pack.columns(douts, scratch, dout, block, head);
      pack.paired(paired_queries, q, block, head);
      pack.paired(paired_douts, dout, block, head);
      for (i64 row = 0; row < BLOCK; row++) {
        Vec dot = {};
        for (i64 at = 0; at < padded; at += LANES)
          dot += pack.fetch(out, block, head, row, at) * pack.fetch(dout, block, head, row, at);
        expected[row] = sum(dot);
        log_sum[row] = row < block.count ? log_sums[(head * blocks + index) * BLOCK + row] : -HIDDEN;
      }
      const i64 own = (head * blocks + index) * floats;
      float* dqueries = starts && ends ? finished_at_once : unfinished + own;
      if (starts)
        for (float* sums : {dqueries, dkeys + own, dvalues + own}) std::fill_n(sums, floats, 0.f);
      const i64 query_words = (block.count + PER - 1) / PER;
      for (i64 seen = std::max(first_key, first_visible); seen <= std::min(index, first_key + SEGMENT - 1); seen++) {
        const i64 rows = round_up(layout.blocks[seen].count, ROW_MULTIPLE);
        const i64 packed = (kv + seen) * words, gradient = (head * blocks + seen) * floats;
        for (i64 first = 0; first < rows; first += STRIP) {
          const i64 height = std::min<i64>(STRIP, rows - first), strip = packed + first * padded / PER;
          product<PER, false>(scores, {keys + strip, padded / PER, 1}, queries, height, BLOCK, depth);
          product<PER, false>(dweights, {values + strip, padded / PER, 1}, douts, height, BLOCK, depth);
          layout.mask(scores, (index - seen) * BLOCK - first, height);
          for (i64 key = 0; key < height; key += PER)
            UNROLLED for (int at = 0; at < BLOCK; at += LANES) {
              Vec dscore[PER];
              UNROLLED for (int j = 0; j < PER; j++) {
                const i64 row = (key + j) * BLOCK;
                const Vec weight = two_to_the<PER>(load(scores + row + at) * layout.log2_scale - load(log_sum + at));
                dscore[j] = weight * (load(dweights + row + at) - load(expected + at));
                store_operand<PER>(weights + row / PER, at, weight);
                store_operand<PER>(dscores + row / PER, at, dscore[j]);
              }
              store(paired_dscores + (first + key) / PER * BLOCK + at, interleave(dscore));
            }
          const i64 sums = gradient + first * padded;
          product<PER, true>(dvalues + sums, {weights, BLOCK / PER, 1}, paired_douts, height, padded, query_words);
          product<PER, true>(dkeys + sums, {dscores, BLOCK / PER, 1}, paired_queries, height, padded, query_words);
        }
        product<PER, true>(dqueries, {paired_keys + packed, 1, padded}, paired_dscores, channels, BLOCK, rows / PER);
      }
      if (!ends) return;
      transpose(scratch, dqueries, padded, BLOCK);
      pack.unpack(dq, scratch, block, head, layout.scale);
    };
    for (const auto& meetings : rounds) {
#pragma omp for collapse(2) schedule(dynamic)
      for (size_t number = 0; number < meetings.size(); number++)
        for (i64 head = 0; head < layout.heads; head++)
          for (i64 index = meetings[number].first; index < meetings[number].end; index++)
            meet(head, index, meetings[number].first_key);
    }
#pragma omp for
    for (i64 task = 0; task < kv_tasks; task++) {
      const i64 group = layout.heads / layout.kv_heads, kv_head = task / blocks, index = task % blocks;
      auto sum_over_group = [&](Heads<T> to, float* gradients, float scale) {
        float* first = gradients + (kv_head * group * blocks + index) * floats;
        for (i64 member = 1; member < group; member++)
          for (i64 at = 0; at < floats; at += LANES)
            store(first + at, load(first + at) + load(first + member * blocks * floats + at));
        pack.unpack(to, first, layout.blocks[index], kv_head, scale);
      };
      sum_over_group(dk, dkeys, layout.scale);
      sum_over_group(dv, dvalues, 1);
    }
  }
}

}  // namespace

#define INPUTS const T *q, i64 q_stride, const T *k, i64 k_stride, const T *v, i64 v_stride
#define SIZES const i64 *bounds, i64 samples, i64 heads, i64 kv_heads, i64 size, i64 window, double scale
#define STRIDED(x) Heads<const T>{x, x##_stride, size}
#define DENSE(Element, x, count) Heads<Element>{x, count * size, size}
#define LAYOUT Layout(bounds, samples, heads, kv_heads, size, window, scale)

EXPORT(attention, (INPUTS, T* out, float* log_sums, SIZES),
       (STRIDED(q), STRIDED(k), STRIDED(v), DENSE(T, out, heads), log_sums, LAYOUT))
EXPORT(attention_backward, (INPUTS, const T* out, const T* dout, const float* log_sums, T* dq, T* dk, T* dv, SIZES),
       (STRIDED(q), STRIDED(k), STRIDED(v), DENSE(const T, out, heads), DENSE(const T, dout, heads), log_sums,
        DENSE(T, dq, heads), DENSE(T, dk, kv_heads), DENSE(T, dv, kv_heads), LAYOUT))
