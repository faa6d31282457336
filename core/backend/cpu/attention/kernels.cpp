// Attention by tiles, with a running softmax (Dao and others, 2022).
//
// A tile is a few rows. It takes its scores against a chunk of keys, turns them into weights, and
// adds the weighted values to its sums. Keys lie across the lanes of the scores, and every sum runs
// in one order, so a row has the same bits in whatever tile it lies.
#include "backend/cpu/attention/pages.h"
#include "backend/cpu/kernels/transcendental.h"

namespace plait {
namespace {

#if defined(__AVX512BF16__)
constexpr bool has_pair_products = true;
#else
constexpr bool has_pair_products = false;
#endif
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr size_t most_vectors = 4;  // There are 32 registers.
#else
constexpr size_t most_vectors = 2;
#endif
constexpr size_t tile_rows = 6, panel_rows = AttentionKernels::panel_rows;
constexpr size_t chunk_keys = AttentionKernels::chunk_keys, score_stride = chunk_keys + 16;

struct Span {
  size_t begin, end;
};

PLAIT_INLINE Span visible_keys(const Head& head, size_t query) {
  const size_t length = head.held + head.appended;
  // With more queries than keys the reach is unlimited, and the place does not matter.
  const size_t place = max(length, head.query_count) - head.query_count + query;
  return {place - min(place, head.reach.before), min(length, place + head.reach.after + 1)};
}

// The parts of pages in the order that a chunk reads them: keys, values, and then the start of what
// follows. They lie too far apart for the processor to foresee, so each read fetches a later one.
class Route {
 public:
  static constexpr size_t lead = 4;

  Route(const Head& head, Span keys, const Head& next, Span next_keys)
      : first_page_(keys.begin / page_tokens), pages_(add(head, keys, SIZE_MAX) / 2) {
    for (size_t added = 0; added < lead;) added += add(next, next_keys, lead - added);
  }
  PLAIT_INLINE const float* const* keys_at(size_t key) const {
    return parts_ + (key / page_tokens - first_page_);
  }
  PLAIT_INLINE const float* const* values_at(size_t key) const { return keys_at(key) + pages_; }

 private:
  size_t add(const Head& head, Span keys, size_t most) {
    const size_t first = keys.begin / page_tokens, end = (keys.end - 1) / page_tokens + 1;
    const size_t count = min(most, 2 * (end - first));
    for (size_t i = 0; i < count; ++i) {
      const bool values = first + i >= end;
      parts_[size_++] = head.pages[values ? 2 * first + i - end : first + i] + head.offset +
                        (values ? head.layout->values_offset : 0);
    }
    return count;
  }

  const float* parts_[2 * chunk_keys / page_tokens + lead];
  size_t size_ = 0, first_page_, pages_;
};

// One tile against one chunk. Keys are counted from the start of the chunk.
struct Tile {
  const Head& head;
  const Route& route;
  size_t chunk;
  const float* queries;
  float *scores, *sums;
  Span visible[tile_rows];
  Span any, all;           // The keys that some row sees, and that every row does.
  float decay[tile_rows];  // Of the sums so far, as the greatest score rises.
};

template <bool narrow>
struct Products {
  static constexpr size_t per_word = narrow ? 2 : 1;
  // Whether the left side is in bfloat16 too. If not, each half of a word takes its own turn.
  static constexpr bool paired = narrow && has_pair_products;
  static constexpr size_t turns = paired ? 1 : per_word;

  // sums[i][v] += the word at `left` in row i * right(v), with only the bits of mask(i) in that.
  template <size_t rows, size_t vectors>
  PLAIT_INLINE static void step(Vec (&sums)[rows][vectors], const float* left, size_t stride,
                                auto right, auto mask) {
#pragma GCC unroll 2
    for (size_t turn = 0; turn < turns; ++turn) {
      Bits words[vectors];
#pragma GCC unroll 4
      for (size_t v = 0; v < vectors; ++v) {
        words[v] = Bits(FullVector{0}.load(right(v)));
        if (turns == 2) words[v] = turn ? words[v] & high_half : words[v] << 16;
      }
#pragma GCC unroll 6
      for (size_t i = 0; i < rows; ++i) {
        uint32_t bits, kept = mask(i);
        __builtin_memcpy(&bits, left + i * stride + turn, sizeof bits);
        if (turns == 2) kept = (turn ? kept >> 16 : kept & 1) ? ~0u : 0;
#pragma GCC unroll 4
        for (size_t v = 0; v < vectors; ++v) add(sums[i][v], bits + Bits{}, words[v] & kept);
      }
    }
  }

  PLAIT_INLINE static void add(Vec& sum, Bits a, Bits b) {
#if defined(__AVX512BF16__)
    if (narrow) return void(sum = _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b)));
#endif
    sum += Vec(a) * Vec(b);
  }

  // The scores of some vectors of keys, from key `first` on.
  template <size_t rows, size_t vectors>
  [[gnu::noinline]] static void score(const Tile& tile, size_t first) {
    const PageLayout& layout = *tile.head.layout;
    const float *keys[vectors], *later[vectors];
    Vec sums[rows][vectors] = {};
#pragma GCC unroll 4
    for (size_t v = 0; v < vectors; ++v) {
      const size_t key = tile.chunk + first + v * lanes;
      const float* const* part = tile.route.keys_at(key);
      keys[v] = *part + key % page_tokens, later[v] = part[Route::lead];
    }
    const size_t stride = staged_width(layout);
    const float* left = tile.queries;
    for (size_t at = 0, end = layout.values_offset; at != end; at += page_tokens, left += turns) {
#pragma GCC unroll 4
      for (size_t v = 0; v < vectors; v += line_floats / lanes) __builtin_prefetch(later[v] + at);
      step(sums, left, stride, [&](size_t v) { return keys[v] + at; }, [](size_t) { return ~0u; });
    }
    float* scores = tile.scores + first;
#pragma GCC unroll 6
    for (size_t i = 0; i < rows; ++i) {
#pragma GCC unroll 4
      for (size_t v = 0; v < vectors; ++v) {
        FullVector{v * lanes}.store(scores + i * score_stride, sums[i][v]);
      }
    }
  }

  // Adds the weighted values to some vectors of the sums, from column `first` on.
  template <size_t rows, size_t vectors>
  [[gnu::noinline]] static void mix(const Tile& tile, size_t first) {
    constexpr size_t page_rows = page_tokens / per_word;
    const size_t stride = tile.head.layout->value_stride;
    const Span shared{(tile.all.begin + per_word - 1) / per_word, tile.all.end / per_word};
    const float* weights = tile.scores;
    Vec sums[rows][vectors] = {};
    for (size_t row = tile.any.begin / per_word; row * per_word < tile.any.end;) {
      const float* const* part = tile.route.values_at(tile.chunk + row * per_word);
      const float* values = *part + row % page_rows * stride + first;
      const uintptr_t to_later = uintptr_t(part[Route::lead]) - uintptr_t(*part);
      const auto right = [&](size_t v) { return values + v * lanes; };
      if (row >= shared.begin && row < shared.end) {
        const size_t end = min(shared.end, (row / page_rows + 1) * page_rows);
        for (; row != end; ++row, values += stride) {
#pragma GCC unroll 4
          for (size_t v = 0; v < vectors; v += line_floats / lanes) {
            __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(right(v)) + to_later));
          }
          step(sums, weights + row * turns, score_stride, right, [](size_t) { return ~0u; });
        }
        continue;
      }
      // A weight of zero is not enough to hide a value, which may be garbage or infinite.
      step(sums, weights + row * turns, score_stride, right, [&](size_t i) {
        const auto sees = [&](size_t key) {
          return key >= tile.visible[i].begin && key < tile.visible[i].end;
        };
        return (sees(row * per_word) ? ~high_half : 0) |
               (sees(row * per_word + per_word - 1) ? high_half : 0);
      });
      ++row;
    }
#pragma GCC unroll 6
    for (size_t i = 0; i < rows; ++i) {
      float* to = tile.sums + i * stride + first;
#pragma GCC unroll 4
      for (size_t v = 0; v < vectors; ++v) {
        const FullVector vector{v * lanes};
        vector.store(to, vector.load(to) * tile.decay[i] + sums[i][v]);
      }
    }
  }
};

// Calls run<vectors>(first) on runs of vectors that cover the span.
template <size_t vectors = most_vectors>
PLAIT_INLINE void for_each_run(Span span, auto run) {
  size_t at = span.begin / lanes * lanes;
  for (; at + (vectors - 1) * lanes < span.end; at += vectors * lanes) {
    run.template operator()<vectors>(at);
  }
  if constexpr (vectors > 1) for_each_run<vectors - 1>({at, span.end}, run);
}

// Calls run<rows>() with room for `count` rows. Any spare ones work on garbage.
PLAIT_INLINE void with_rows(size_t count, auto run) {
  if (count == 1) return run.template operator()<1>();
  count <= 3 ? run.template operator()<3>() : run.template operator()<tile_rows>();
}

// What the softmax of a row has seen so far.
struct Running {
  static constexpr float lowest = -__FLT_MAX__;

  Vec total;
  float greatest;
};

void add_bias(float* scores, const float* bias, bool repeated, size_t count) {
  for_each_vector(count, [&](auto vector) {
    const Vec term = repeated ? splat(*bias) : vector.load(bias);
    vector.store(scores, term == -infinity ? term : vector.load(scores) + term);
  });
}

// e^x, for x up to zero. A weight that is about to be rounded to bfloat16 needs only four digits.
PLAIT_INLINE Vec weight_of(Vec x) {
#if defined(__AVX512BF16__)
  const Vec power = x * 1.44269504f, part = _mm512_maskz_reduce_ps(0xffff, power, _MM_FROUND_FLOOR);
  const Vec of_part = 1 + part * (0.695116786f + part * (0.227644991f + part * 0.0770670429f));
  return _mm512_maskz_scalef_ps(0xffff, of_part, power);
#else
  return exp_bounded(x);
#endif
}

// Puts minus infinity at the keys that a row does not see, and gives its greatest score so far.
PLAIT_INLINE float hide_and_find_greatest(float* scores, Span any, Span visible, float so_far) {
  const size_t first = any.begin / lanes * lanes;
  const auto hide = [&](size_t at) {
    const Ints key = lane_numbers() + int32_t(at);
    const Ints seen = (key >= int32_t(visible.begin)) & (key < int32_t(visible.end));
    FullVector{at}.store(scores, seen ? FullVector{at}.load(scores) : splat(-infinity));
  };
  for (size_t at = first; at < visible.begin; at += lanes) hide(at);
  for (size_t at = visible.end / lanes * lanes; at < any.end; at += lanes) hide(at);
  Vec greatest = splat(so_far);
#pragma GCC unroll 2
  for (size_t at = first; at < any.end; at += lanes) {
    greatest = larger(FullVector{at}.load(scores), greatest);
  }
  return largest_lane(greatest);
}

// Turns a row of scores into weights in their place, and gives the decay of the earlier ones.
template <bool paired>
PLAIT_INLINE float weigh(float* scores, Span any, float greatest, Running& running) {
  Vec total{};
#pragma GCC unroll 2
  for (size_t at = any.begin / lanes * lanes; at < any.end; at += lanes) {
    const Vec weight = weight_of(FullVector{at}.load(scores) - greatest);
    total += weight;
    paired ? store_narrow(scores, at, weight) : FullVector{at}.store(scores, weight);
  }
  const bool is_first = running.greatest == Running::lowest;
  const Vec decay = is_first ? Vec{} : exp_bounded(splat(running.greatest - greatest));
  running = {running.total * decay + total, greatest};
  return decay[0];
}

template <bool narrow>
class Panel {
  using Kernel = Products<narrow>;

 public:
  Panel(const Head& head, size_t first_row, float* scratch)
      : head_(head),
        layout_(*head.layout),
        count_(min(panel_rows, head.query_count * head.group - first_row)),
        scores_(scratch),
        queries_(scores_ + tile_rows * score_stride),
        sums_(queries_ + panel_rows * staged_width(layout_)) {
    const size_t queries_ahead = panel_rows / head.group + 1;
    size_t query = first_row / head.group, member = first_row % head.group;
    for (size_t i = 0; i < count_; ++i) {
      places_[i] = {query, member, visible_keys(head, query)};
      running_[i] = {Vec{}, Running::lowest};
      const float* x = head.queries.data + query * head.queries.stride + member * layout_.key_width;
      stage<Kernel::paired>(head, x, query, head.scale, queries_ + i * staged_width(layout_));
      if (query + queries_ahead < head.query_count) {
        prefetch(x + queries_ahead * head.queries.stride, layout_.key_width);
      }
      prefetch(result_of(i), layout_.value_width);
      if (++member == head.group) member = 0, ++query;
    }
    __builtin_memset(sums_, 0, count_ * layout_.value_stride * sizeof(float));
  }

  // `next` is the head whose first query will be at work after this panel.
  void run(const Head& next) {
    const size_t end = places_[count_ - 1].visible.end;
    const auto chunk_from = [&](size_t key) {
      return Span{key, min(end, (key / chunk_keys + 1) * chunk_keys)};
    };
    for (Span keys = chunk_from(places_[0].visible.begin); keys.begin < end;) {
      const Span later = chunk_from(keys.end);
      const Route route = keys.end < end ? Route(head_, keys, head_, later)
                                         : Route(head_, keys, next, visible_keys(next, 0));
      for (size_t top = 0; top < count_; top += tile_rows) {
        run_tile(top, keys.begin / chunk_keys * chunk_keys, route);
      }
      keys = later;
    }
    for (size_t i = 0; i < count_; ++i) finish(i);
  }

 private:
  struct Place {
    size_t query, member;  // The second is among the heads of the group.
    Span visible;
  };

  void run_tile(size_t top, size_t chunk, const Route& route) {
    const size_t rows = min(tile_rows, count_ - top);
    Tile tile{head_,   route,
              chunk,   queries_ + top * staged_width(layout_),
              scores_, sums_ + top * layout_.value_stride};
    const auto in_chunk = [&](size_t key) { return min(max(key, chunk) - chunk, chunk_keys); };
    for (size_t i = 0; i < tile_rows; ++i) {
      const Span visible = places_[top + min(i, rows - 1)].visible;
      tile.visible[i] = {in_chunk(visible.begin), in_chunk(visible.end)};
    }
    const Span first = tile.visible[0], last = tile.visible[rows - 1];
    tile.any = {first.begin, last.end}, tile.all = {last.begin, first.end};
    if (first.begin >= last.end) return;

    with_rows(rows, [&]<size_t room>() {
      for_each_run(tile.any, [&]<size_t vectors>(size_t at) {
        Kernel::template score<room, vectors>(tile, at);
      });
    });
    // Each step waits long for the one before, so all the rows take one step before the next.
    float greatest[tile_rows];
    for (size_t i = 0; i < rows; ++i) {
      float* scores = scores_ + i * score_stride;
      const Span visible = tile.visible[i];
      if (const BiasStrides& strides = head_.bias_strides; head_.bias) {
        const Place& place = places_[top + i];
        add_bias(scores + visible.begin,
                 head_.bias + place.member * strides.head + place.query * strides.query +
                     (chunk + visible.begin) * strides.key,
                 strides.key == 0, visible.end - visible.begin);
      }
      greatest[i] = hide_and_find_greatest(scores, tile.any, visible, running_[top + i].greatest);
    }
    for (size_t i = 0; i < rows; ++i) {
      tile.decay[i] = weigh<Kernel::paired>(scores_ + i * score_stride, tile.any, greatest[i],
                                            running_[top + i]);
    }
    with_rows(rows, [&]<size_t room>() {
      for_each_run({0, layout_.value_width}, [&]<size_t vectors>(size_t at) {
        Kernel::template mix<room, vectors>(tile, at);
      });
    });
  }

  float* result_of(size_t i) const {
    return head_.results.data + places_[i].query * head_.results.stride +
           places_[i].member * layout_.value_width;
  }

  void finish(size_t i) const {
    const float sum = total(running_[i].total), factor = sum == 0 ? 0 : 1 / sum;
    const float* from = sums_ + i * layout_.value_stride;
    float* to = result_of(i);
    for_each_vector(layout_.value_width,
                    [&](auto vector) { vector.store(to, vector.load(from) * factor); });
  }

  const Head& head_;
  const PageLayout& layout_;
  size_t count_;
  float *scores_, *queries_, *sums_;
  Place places_[panel_rows];
  Running running_[panel_rows];
};

template <bool narrow>
void attend(const Head& head, size_t first, size_t step, const Head* next, float* scratch) {
  const size_t rows = head.query_count * head.group;
  // The next head's new key will be written across all of these lines.
  if (next && next->held > 0) prefetch(page_of(*next, next->held - 1), next->layout->values_offset);
  for (size_t row = first * panel_rows; row < rows; row += step * panel_rows) {
    Panel<narrow>(head, row, scratch).run(next && next->query_count ? *next : head);
  }
}

size_t scratch_needed(const PageLayout& layout) {
  return tile_rows * score_stride + panel_rows * (staged_width(layout) + layout.value_stride);
}

template <bool narrow>
constexpr AttentionKernels kernels_for{append<narrow>, attend<narrow>, scratch_needed};

}  // namespace

// By precision. The table with products of pairs serves for bfloat16 alone.
extern constinit const AttentionKernels PLAIT_TABLE[] = {kernels_for<has_pair_products>,
                                                         kernels_for<true>};

}  // namespace plait
