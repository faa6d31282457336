// Work along one axis: sums, norms, extremes and running sums.
//
// A line is the `length` elements along that axis. Where lines lie side by side, as columns, a
// vector holds one element of each. Otherwise it holds neighbours in one line.
#pragma once

#include "backend/cpu/kernels/sums.h"

namespace plait {
namespace {

// How many columns are worked on together. What is kept for each stays in the first-level cache.
constexpr size_t strip_width = 1024;

// Calls visit(the strip's first element, the number of its first line, how many lines it has).
PLAIT_INLINE void for_each_strip(AxisExtents extents, auto visit) {
  const auto [outer, length, inner] = extents;
  for (size_t group = 0; group < outer; ++group) {
    for (size_t left = 0; left < inner; left += strip_width) {
      visit(group * length * inner + left, group * inner + left, min(strip_width, inner - left));
    }
  }
}

void sum_lines(const float* x, float* y, AxisExtents extents) {
  const auto [outer, length, inner] = extents;
  for (size_t group = 0; group < outer; ++group, x += length * inner, y += inner) {
    if (inner != 1) {
      sum_rows({nullptr, x, int64_t(inner), length}, inner, {y, true});
    } else if (length < lanes) {  // What `sum` gives, without the cost of its loops.
      *y = float(total_in_doubles(widened(fold(PartialVector{0, length}.load(x) + 0.0f))));
    } else {
      *y = float(sum(x, length));
    }
  }
}

// What a line's elements are multiplied by, to give the gradient of its norm.
PLAIT_INLINE double slope_of_norm(double squares, float gradient) {
  return squares == 0 ? 0 : gradient / __builtin_sqrt(squares);
}

void norms_of_rows(const float* x, float* y, const float* gradient, size_t rows, size_t width) {
  for (size_t row = 0; row < rows; ++row, x += width) {
    HalfInDoubles first{}, second{};
    for_each_vector(width, [&](auto vector) {
      const InDoubles v(vector.load(x));
      first += v.first * v.first, second += v.second * v.second;
    });
    double squares = 0;
    for (size_t lane = 0; lane < lanes / 2; ++lane) squares += (first + second)[lane];
    if (!gradient) {
      y[row] = float(__builtin_sqrt(squares));
    } else if (const double slope = slope_of_norm(squares, gradient[row]); gradient[row] != 0) {
      for_each_vector(width, [=, dx = y + row * width](auto vector) {
        store_or_add({dx}, vector, in_doubles([=](auto v) { return v * slope; }, vector.load(x)));
      });
    }
  }
}

void norms_of_lines(const float* x, float* y, const float* gradient, AxisExtents extents) {
  const size_t length = extents.length, inner = extents.inner;
  if (inner == 1) return norms_of_rows(x, y, gradient, extents.outer, length);
  for_each_strip(extents, [=](size_t start, size_t line, size_t count) {
    double totals[strip_width];
    for (size_t j = 0; j < count; ++j) totals[j] = 0;
    for (size_t k = 0, at = start; k < length; ++k, at += inner) {
      for (size_t j = 0; j < count; ++j) totals[j] += double(x[at + j]) * x[at + j];
    }
    for (size_t j = 0; j < count; ++j) {
      if (gradient) {
        totals[j] = slope_of_norm(totals[j], gradient[line + j]);
      } else {
        y[line + j] = float(__builtin_sqrt(totals[j]));
      }
    }
    for (size_t k = 0, at = start; gradient && k < length; ++k, at += inner) {
      for (size_t j = 0; j < count; ++j) {
        const float flow = float(x[at + j] * totals[j]);
        y[at + j] += gradient[line + j] != 0 ? flow : 0;
      }
    }
  });
}

// The smallest element is the largest once the signs are flipped.
struct Direction {
  explicit Direction(bool largest) : flip(largest ? 0 : 0x80000000) {}
  PLAIT_INLINE Vec load(auto vector, const float* x) const {
    return vector.or_else(Vec(Bits(vector.load(x)) ^ flip), -infinity);
  }

  uint32_t flip;
};

// Where the first element is whose lane of test(vector) is set, or `count`.
PLAIT_INLINE size_t find_first(size_t count, auto test) {
  size_t at = 0;
  for (; at + lanes <= count; at += lanes) {
    if (const uint32_t found = lane_bits(test(FullVector{at}))) return at + __builtin_ctz(found);
  }
  const PartialVector rest{at, count - at};
  return at + __builtin_ctz(lane_bits(test(rest)) | 1u << rest.count);
}

size_t first_beyond(const float* x, size_t count, float bound, bool larger) {
  const Direction direction(larger);
  return find_first(count, [=, bar = larger ? bound : -bound](auto vector) {
    return ~(direction.load(vector, x) <= bar);
  });
}

// It finds the best block first, so that only that one is read twice.
size_t best_of_row(const float* x, size_t count, Direction direction) {
  constexpr size_t block = 64 * lanes;
  float best = -infinity;
  size_t best_start = 0;
  for (size_t start = 0; start < count; start += block) {
    const size_t size = min(block, count - start);
    Vec most = splat(-infinity), nans{};
    for_each_vector(size, [&](auto vector) {
      const Vec v = direction.load(vector, x + start);
      most = larger(v, most), nans = v != v ? v : nans;
    });
    if (lane_bits(nans != nans)) {
      return start + find_first(size, [=](auto vector) {
               return vector.load(x + start) != vector.load(x + start);
             });
    }
    if (const float found = largest_lane(most); found > best) best = found, best_start = start;
  }
  return best_start + find_first(count - best_start, [=](auto vector) {
           return direction.load(vector, x + best_start) == best;
         });
}

void best_of_columns(const float* x, size_t length, size_t stride, size_t count,
                     Direction direction, Bits* positions) {
  Vec best[strip_width / lanes];
  for_each_vector(count, [&](auto vector) {
    best[vector.at / lanes] = direction.load(vector, x), positions[vector.at / lanes] = Bits{};
  });
  for (uint32_t k = 1; k < length; ++k) {
    for_each_vector(count, [&, row = x + k * stride](auto vector) {
      const size_t at = vector.at / lanes;
      const Vec before = best[at], next = direction.load(vector, row);
      // Nothing beats a NaN, not even another.
      const Vec rival = before == before ? next : Vec{}, bar = before == before ? before : Vec{};
      positions[at] = rival <= bar ? positions[at] : Bits{} + k;
      best[at] = rival <= bar ? before : next;
    });
  }
}

void best_of_lines(Reduce::Kind kind, const Reduce::Item& item) {
  using enum Reduce::Kind;
  const auto* x = reinterpret_cast<const float*>(item.x);
  const size_t outer = item.extents.outer, length = item.extents.length, inner = item.extents.inner;
  const Direction direction(kind == max || kind == argmax);
  Bits winners[strip_width / lanes];
  auto* positions = reinterpret_cast<uint32_t*>(winners);
  // For `count` lines from `line` on, which start `apart` from each other.
  const auto finish = [&](size_t start, size_t line, size_t count, size_t apart) {
    auto* y = reinterpret_cast<float*>(item.result);
    const auto place = [&](size_t j) { return start + j * apart + positions[j] * inner; };
    if (const float* gradient = item.gradient) {
      for (size_t j = 0; j < count; ++j) y[place(j)] += gradient[line + j];
    } else if (kind == argmax || kind == argmin) {
      for (size_t j = 0; j < count; ++j) reinterpret_cast<int64_t*>(y)[line + j] = positions[j];
    } else {
      for (size_t j = 0; j < count; ++j) y[line + j] = x[place(j)];
    }
  };
  if (inner != 1) {
    return for_each_strip(item.extents, [&](size_t start, size_t line, size_t count) {
      best_of_columns(x + start, length, inner, count, direction, winners);
      finish(start, line, count, 1);
    });
  }
  // Short rows are turned into columns, if there are enough of them to fill vectors.
  constexpr size_t longest_turned = 32, together = 128;
  for (size_t line = 0; line < outer; line += together) {
    const size_t count = plait::min(together, outer - line), start = line * length;
    if (length <= longest_turned && count >= lanes / 2) {
      alignas(Vec) float turned[longest_turned * together];
      transpose_matrix(x + start, int64_t(length), {turned, true}, together, count, length);
      best_of_columns(turned, length, together, count, direction, winners);
    } else {
      for (size_t j = 0; j < count; ++j) {
        positions[j] = uint32_t(best_of_row(x + start + j * length, length, direction));
      }
    }
    finish(start, line, count, length);
  }
}

void best_by_segment(const Reduce::Item& item, size_t count, float* best) {
  const size_t length = item.extents.length, inner = item.extents.inner;
  const auto* x = reinterpret_cast<const float*>(item.x);
  auto* result = reinterpret_cast<int64_t*>(item.result);
  float* winners = best + count * inner;  // They hold the bits of integers.
  for (size_t group = 0; group < item.extents.outer;
       ++group, x += length * inner, result += count * inner) {
    for (size_t at = 0; at < count * inner; ++at)
      best[at] = -infinity, winners[at] = __builtin_bit_cast(float, uint32_t(length));
    // From the last row up, so that of equal elements the first wins.
    for (size_t k = length; k-- > 0;) {
      const size_t start = size_t(item.segments[k]) * inner;
      for_each_vector(inner, [=, places = winners + start](auto vector) {
        const Vec next = vector.load(x + k * inner), before = vector.load(best + start);
        const Ints wins = before <= next;
        vector.store(best + start, next != next ? next : wins ? next : before);
        const Vec row = Vec(Bits{} + uint32_t(k));
        vector.store(places, next != next ? row : wins ? row : vector.load(places));
      });
    }
    for (size_t at = 0; at < count * inner; ++at)
      result[at] = __builtin_bit_cast(uint32_t, winners[at]);
  }
}

void reduce(Reduce::Kind kind, const Reduce::Item& item) {
  const auto* x = reinterpret_cast<const float*>(item.x);
  auto* y = reinterpret_cast<float*>(item.result);
  kind == Reduce::Kind::sum    ? sum_lines(x, y, item.extents)
  : kind == Reduce::Kind::norm ? norms_of_lines(x, y, item.gradient, item.extents)
                               : best_of_lines(kind, item);
}

template <class T, class Total>
void scan_lines(const Scan::Item& item, bool reverse) {
  const size_t length = item.extents.length, inner = item.extents.inner;
  const auto* x = reinterpret_cast<const T*>(item.x);
  auto* y = reinterpret_cast<T*>(item.result);
  const size_t first = reverse ? (length - 1) * inner : 0, step = reverse ? -inner : inner;
  const auto advance = [=, add = item.add](Total& total, size_t at) __attribute__((always_inline)) {
    total += x[at];
    y[at] = add ? y[at] + T(total) : T(total);
  };
  if (inner == 1) {
    for (size_t row = 0, rows = item.extents.outer; row < rows; ++row) {
      Total total = 0;
      for (size_t k = 0, at = row * length + first; k < length; ++k, at += step) advance(total, at);
    }
    return;
  }
  for_each_strip(item.extents, [=](size_t start, size_t, size_t count) {
    Total totals[strip_width];
    for (size_t j = 0; j < count; ++j) totals[j] = 0;
    for (size_t k = 0, at = start + first; k < length; ++k, at += step) {
      for (size_t j = 0; j < count; ++j) advance(totals[j], at + j);
    }
  });
}

// Unsigned integers wrap around, as NumPy's do. Floats are summed in double precision.
void scan(DType dtype, bool reverse, const Scan::Item& item) {
  dtype == DType::float32 ? scan_lines<float, double>(item, reverse)
                          : scan_lines<uint64_t, uint64_t>(item, reverse);
}

}  // namespace
}  // namespace plait
