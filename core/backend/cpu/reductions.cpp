// Commands that combine elements: Sum, Reduce, Normalize and SumSquares.
#include <functional>
#include <numeric>

#include "backend/cpu/device.h"
#include "base/small_vector.h"
#include "base/workers.h"

namespace plait {
namespace {

// What it costs to add up one element that is not in cache, in multiply-adds.
constexpr size_t work_per_read = 4;

void sum_integers(const Reduce::Item& item) {
  const auto [outer, length, inner] = item.extents;
  const auto* x = reinterpret_cast<const uint64_t*>(item.x);
  auto* y = reinterpret_cast<uint64_t*>(item.result);
  std::fill_n(y, outer * inner, 0);
  for (size_t group = 0; group < outer; ++group, y += inner) {
    if (inner == 1) {
      *y = std::reduce(x, x + length), x += length;
      continue;
    }
    for (size_t k = 0; k < length; ++k) {
      for (size_t column = 0; column < inner; ++column) y[column] += *x++;
    }
  }
}

// Of integers or bools.
template <class T, class Better>
void find_best(const Reduce::Item& item, bool gives_position) {
  const auto [outer, length, inner] = item.extents;
  const auto* x = reinterpret_cast<const T*>(item.x);
  for (size_t group = 0, to = 0; group < outer; ++group) {
    for (size_t column = 0; column < inner; ++column, ++to) {
      const size_t start = group * length * inner + column;
      size_t position = 0;
      T best = x[start];
      for (size_t k = 1; k < length; ++k) {
        const T next = x[start + k * inner];
        if (Better{}(next, best)) best = next, position = k;
      }
      if (gives_position) {
        reinterpret_cast<int64_t*>(item.result)[to] = int64_t(position);
      } else {
        reinterpret_cast<T*>(item.result)[to] = best;
      }
    }
  }
}

template <class T>
void find_largest_by_segment(const Reduce::Item& item) {
  const auto [outer, length, inner] = item.extents;
  const size_t count = *item.segment_count;
  check_indices({item.segments, length}, count, false);
  if constexpr (std::is_same_v<T, float>) {
    const auto room = std::make_unique_for_overwrite<float[]>(2 * count * inner);
    return kernels().best_by_segment(item, count, room.get());
  }
  const auto* x = reinterpret_cast<const T*>(item.x);
  auto* result = reinterpret_cast<int64_t*>(item.result);
  const auto none = int64_t(length);
  std::fill_n(result, outer * count * inner, none);
  for (size_t group = 0; group < outer; ++group, x += length * inner) {
    for (size_t k = 0; k < length; ++k) {
      int64_t* winners = result + (group * count + item.segments[k]) * inner;
      for (size_t column = 0; column < inner; ++column) {
        int64_t& winner = winners[column];
        if (winner == none || x[k * inner + column] > x[winner * inner + column])
          winner = int64_t(k);
      }
    }
  }
}

}  // namespace

void CpuDevice::submit(const Sum& command) {
  constexpr size_t line = Pool::alignment / sizeof(float);
  const float* const* terms = command.terms.data();
  size_t largest = 0;
  for (const Sum::Item& item : command.items) largest = std::max(largest, item.count * item.width);
  if (threads_for(largest * work_per_read) == 1) {
    return kernels().sums(command.items.data(), command.items.size(), terms);
  }
  for (const Sum::Item& item : command.items) {
    const size_t lines = (item.width + line - 1) / line;
    share_range(lines, item.count * item.width * work_per_read, [&](size_t begin, size_t end) {
      const size_t left = begin * line, right = std::min(item.width, end * line);
      kernels().sum_rows({terms, nullptr, 0, item.count, left}, right - left, item.total + left);
    });
    terms += item.count;
  }
}

void CpuDevice::submit(const Reduce& command) {
  using enum Reduce::Kind;
  const Reduce::Kind kind = command.kind;
  with_dtype(command.dtype, [&]<class T>(T) {
    for (const Reduce::Item& item : command.items) {
      if (item.segment_count) {
        find_largest_by_segment<T>(item);
      } else if constexpr (std::is_same_v<T, float>) {
        kernels().reduce(kind, item);
      } else if (kind == sum) {
        sum_integers(item);
      } else if (kind == max || kind == argmax) {
        find_best<T, std::greater<>>(item, kind == argmax);
      } else {
        find_best<T, std::less<>>(item, kind == argmin);
      }
    }
  });
}

void CpuDevice::submit(const Normalize& command) {
  // What one element costs, in multiply-adds.
  constexpr size_t work_per_element = 32;
  const std::span<const Normalize::Item> items = command.items;
  size_t work = 0;
  for (const Normalize::Item& item : items) {
    work += item.rows * item.width * work_per_element;
    if (!command.has_labels() || command.backward) continue;
    const size_t labels = item.extra_repeated ? 1 : item.rows;
    check_indices({reinterpret_cast<const int64_t*>(item.extra), labels}, item.width, false);
  }
  const auto kernel = std::bind_front(kernels().normalize, command.kind, command.backward);
  if (items.size() == 1) {
    share_range(items[0].rows, work,
                [&](size_t begin, size_t end) { kernel(items[0], begin, end); });
    return;
  }
  // Gradients that are added may collide, and so come afterwards, on one thread.
  const auto adds = [&](const Normalize::Item& item) {
    return command.backward && !item.dx.overwrite;
  };
  share_range(items.size(), work, [&](size_t begin, size_t end) {
    for (size_t at = begin; at < end; ++at) {
      if (!adds(items[at])) kernel(items[at], 0, items[at].rows);
    }
  });
  for (const Normalize::Item& item : items) {
    if (adds(item)) kernel(item, 0, item.rows);
  }
}

// A long array is summed in pieces of one length, however many threads there are.
void CpuDevice::measure(const SumSquares& command) {
  constexpr size_t piece = 1 << 16;
  for (const SumSquares::Item& item : command.items) {
    SmallVector<double> sums((item.count + piece - 1) / piece);
    share_range(sums.size(), item.count * work_per_read, [&](size_t begin, size_t end) {
      for (size_t at = begin; at < end; ++at) {
        const size_t first = at * piece;
        sums[at] = kernels().sum_squares(item.data + first, std::min(piece, item.count - first));
      }
    });
    *item.total = std::accumulate(sums.begin(), sums.end(), 0.0);
  }
}

}  // namespace plait
