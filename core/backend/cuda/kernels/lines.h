// Kernels that work along one axis: reductions, running sums and sorting.
#pragma once

#include "backend/cuda/kernels/block.h"

namespace plait::cuda {

// Where a line starts, in an array whose middle axis has this length.
inline u64 line_start(const Extents& extents, u32 line, u32 length) {
  return u64(line / extents.inner) * length * extents.inner + line % extents.inner;
}

// The elements of one line.
template <class T>
struct Line {
  Line(const void* array, const Extents& extents, u32 line)
      : first(static_cast<const T*>(array) + line_start(extents, line, extents.length)),
        stride(extents.inner) {}
  T operator[](u64 position) const { return first[position * stride]; }

  // Whether position `a` comes before `b`. NaN is the largest, unless it is to come first anyway.
  bool precedes(u32 a, u32 b, bool descending, bool nan_first) const {
    const T x = (*this)[a], y = (*this)[b];
    if ((x != x) != (y != y)) return (x != x) == nan_first;
    return x < y ? !descending : y < x ? descending : a < b;
  }

  const T* first;
  u64 stride;
};

template <class T>
void find_best(const ReduceItem& item, u32 block) {
  __shared__ u32 winners[threads];
  const Extents extents = item.extents;
  const u32 lines = extents.outer * extents.inner;
  const bool largest = item.kind == ReduceItem::max || item.kind == ReduceItem::argmax;
  each_lane(block, lines, item.lanes, [&](u32 line, u32 lane, u32 thread) {
    const Line<T> x(item.x, extents, line);
    u32 best = 0;
    for (u64 at = lane; at < extents.length; at += item.lanes) {
      if (x.precedes(u32(at), best, largest, true)) best = u32(at);
    }
    winners[thread] = best;
  });
  each_lane(block, lines, item.lanes, [&](u32 line, u32 lane, u32 thread) {
    if (lane > 0) return;
    const Line<T> x(item.x, extents, line);
    u32 best = 0;
    for (u32 at = thread; at < threads; at += threads / item.lanes) {
      if (x.precedes(winners[at], best, largest, true)) best = winners[at];
    }
    if (item.gradient) {
      const u64 at = line_start(extents, line, extents.length) + u64(best) * extents.inner;
      static_cast<float*>(item.result)[at] += item.gradient[line];
    } else if (item.kind == ReduceItem::argmax || item.kind == ReduceItem::argmin) {
      static_cast<i64*>(item.result)[line] = best;
    } else {
      static_cast<T*>(item.result)[line] = x[best];
    }
  });
}

template <class T>
void find_largest_by_segment(const ReduceItem& item, u32 block, Complaint* complaint) {
  const Extents extents = item.extents;
  each_lane(block, extents.outer * extents.inner, 1, [&](u32 line, u32, u32) {
    const Line<T> x(item.x, extents, line);
    i64* winners = static_cast<i64*>(item.result) + line_start(extents, line, item.segment_count);
    for (u64 at = 0; at < item.segment_count; ++at) winners[at * extents.inner] = extents.length;
    for (u32 at = 0; at < extents.length; ++at) {
      const i64 segment = checked_index(item.segments, at, item.segment_count, false, complaint);
      if (segment < 0) continue;
      i64& winner = winners[segment * extents.inner];
      if (winner == extents.length || x.precedes(at, u32(winner), true, true)) winner = at;
    }
  });
}

inline void find_norms(const ReduceItem& item, u32 block) {
  __shared__ double parts[threads];
  const Extents extents = item.extents;
  const u32 lines = extents.outer * extents.inner, apart = threads / item.lanes;
  each_lane(block, lines, item.lanes, [&](u32 line, u32 lane, u32 thread) {
    const Line<float> x(item.x, extents, line);
    double squares = 0;
    for (u64 at = lane; at < extents.length; at += item.lanes) squares += double(x[at]) * x[at];
    parts[thread] = squares;
  });
  each_lane(block, lines, item.lanes, [&](u32 line, u32 lane, u32 thread) {
    double squares = 0;
    for (u32 at = thread % apart; at < threads; at += apart) squares += parts[at];
    float* result = static_cast<float*>(item.result);
    if (!item.gradient) {
      if (lane == 0) result[line] = float(sqrt(squares));
    } else if (squares != 0 && item.gradient[line] != 0) {
      const Line<float> x(item.x, extents, line);
      const double slope = item.gradient[line] / sqrt(squares);
      result += line_start(extents, line, extents.length);
      for (u64 at = lane; at < extents.length; at += item.lanes) {
        result[at * extents.inner] += float(x[at] * slope);
      }
    }
  });
}

// Each lane sums one stretch of a line. Calls use(line, lane, start, end, the sum before `start`).
template <class T, class Total, class Use>
void sum_stretches(const void* array, const Extents& extents, u32 block, u32 lanes, bool reverse,
                   Use use) {
  __shared__ Total totals[threads];
  const u64 length = extents.length, elements = threads / lanes;
  each_lane(block, extents.outer * extents.inner, lanes, [&](u32 line, u32 lane, u32 thread) {
    const Line<T> x(array, extents, line);
    Total total = 0;
    for (u64 at = length * lane / lanes; lane + 1 < lanes && at < length * (lane + 1) / lanes;
         ++at) {
      total += x[reverse ? length - 1 - at : at];
    }
    totals[thread] = total;
  });
  each_lane(block, extents.outer * extents.inner, lanes, [&](u32 line, u32 lane, u32 thread) {
    Total before = 0;
    for (u32 earlier = 1; earlier <= lane; ++earlier) before += totals[thread - earlier * elements];
    use(line, lane, length * lane / lanes, length * (lane + 1) / lanes, before);
  });
}

// Floats are summed by the `sum` kernel.
PLAIT_KERNEL(reduce, Work<ReduceItem>) {
  const Share share = share_of(given);
  for (u32 number = share.item; number < share.item + share.count; ++number) {
    const ReduceItem item = given.items[number];
    if (item.segments) {
      with_type(item.stored, [&](auto sample) {
        find_largest_by_segment<decltype(sample)>(item, share.block, given.complaint);
      });
    } else if (item.kind == ReduceItem::norm) {
      find_norms(item, share.block);
    } else if (item.kind == ReduceItem::sum) {
      sum_stretches<u64, u64>(item.x, item.extents, share.block, item.lanes, false,
                              [&](u32 line, u32 lane, u64 at, u64 end, u64 total) {
                                if (lane + 1 < item.lanes) return;
                                for (; at < end; ++at)
                                  total += Line<u64>(item.x, item.extents, line)[at];
                                static_cast<u64*>(item.result)[line] = total;
                              });
    } else {
      with_type(item.stored, [&](auto sample) { find_best<decltype(sample)>(item, share.block); });
    }
  }
}

template <class T, class Total>
void scan_lines(const ScanItem& item, u32 block) {
  const Extents extents = item.extents;
  sum_stretches<T, Total>(item.x, extents, block, item.lanes, item.reverse,
                          [&](u32 line, u32, u64 at, u64 end, Total total) {
                            T* result = static_cast<T*>(item.result) +
                                        line_start(extents, line, extents.length);
                            for (; at < end; ++at) {
                              const u64 position = item.reverse ? extents.length - 1 - at : at;
                              total += Line<T>(item.x, extents, line)[position];
                              T& to = result[position * extents.inner];
                              to = item.add ? to + T(total) : T(total);
                            }
                          });
}

PLAIT_KERNEL(scan, Work<ScanItem>) {
  const Share share = share_of(given);
  for (u32 number = share.item; number < share.item + share.count; ++number) {
    const ScanItem item = given.items[number];
    item.stored == Stored::float32 ? scan_lines<float, double>(item, share.block)
                                   : scan_lines<u64, u64>(item, share.block);
  }
}

// Each element finds its own rank: at first by counting, and later by a search of the run beside
// it.
template <class T>
void place_in_order(const SortItem& item, u32 element) {
  const u64 length = item.extents.length, at = element % length;
  const u32 line = u32(element / length);
  const Line<T> x(item.x, item.extents, line);
  const u32* from = item.from ? item.from + line * length : nullptr;
  const u32 position = from ? from[at] : u32(at);
  const auto is_earlier = [&](u32 other) {
    return x.precedes(other, position, item.descending, item.descending);
  };
  const u64 start = at - at % item.run;
  u64 rank = start;
  if (from) {
    const u64 beside = smaller((at / item.run ^ 1) * item.run, length);
    u64 low = beside, high = smaller(beside + item.run, length);
    while (low < high) {
      const u64 middle = (low + high) / 2;
      is_earlier(from[middle]) ? low = middle + 1 : high = middle;
    }
    rank = smaller(start, beside) + (at - start) + (low - beside);
  } else {
    for (u64 other = start; other < smaller(start + item.run, length); ++other) {
      rank += is_earlier(u32(other));
    }
  }
  if (item.to) {
    item.to[line * length + rank] = position;
  } else if (rank < item.count) {
    const u64 to = line_start(item.extents, line, item.count) + rank * item.extents.inner;
    static_cast<i64*>(item.positions)[to] = position;
  }
}

PLAIT_KERNEL(sort, Work<SortItem>) {
  const Share share = share_of(given);
  const SortItem item = given.items[share.item];
  each_element(share.block, item.extents.outer * item.extents.length * item.extents.inner,
               [&](u32 element) {
                 with_type(item.stored,
                           [&](auto sample) { place_in_order<decltype(sample)>(item, element); });
               });
}

// It has a block for each item, and no tasks.
PLAIT_KERNEL(sum_squares, Work<SquaresItem>) {
  const SquaresItem item = given.items[block_number()];
  const double total =
      sum_of(item.count, [&](u32 at) { return double(item.data[at]) * item.data[at]; });
  each_thread([&](u32 thread) {
    if (thread == 0) *item.total = total;
  });
}

}  // namespace plait::cuda
