// Commands that go along an axis in order: Sort and Scan.
#include <algorithm>
#include <cmath>

#include "backend/cpu/device.h"

namespace plait {
namespace {

template <class T>
bool is_less(T a, T b) {
  return a < b || (std::isnan(b) && !std::isnan(a));
}

template <class T>
void sort_lines(const Sort::Item& item) {
  struct Entry {
    T value;
    uint32_t position;
  };
  const auto comes_first = [&](Entry a, Entry b) {
    if (is_less(a.value, b.value)) return !item.descending;
    return is_less(b.value, a.value) ? item.descending : a.position < b.position;
  };
  const auto [outer, length, inner] = item.extents;
  std::vector<Entry> line(length);
  const auto wanted_end = line.begin() + item.count;
  for (size_t group = 0; group < outer; ++group) {
    const T* x = reinterpret_cast<const T*>(item.x) + group * length * inner;
    int64_t* positions = item.positions + group * item.count * inner;
    for (size_t column = 0; column < inner; ++column) {
      for (uint32_t k = 0; k < length; ++k) line[k] = {x[k * inner + column], k};
      std::nth_element(line.begin(), wanted_end, line.end(), comes_first);
      std::sort(line.begin(), wanted_end, comes_first);
      for (size_t k = 0; k < item.count; ++k) positions[k * inner + column] = line[k].position;
    }
  }
}

template <class T, class Total>
void scan_lines(const Scan::Item& item, bool reverse) {
  const auto [outer, length, inner] = item.extents;
  const auto* x = reinterpret_cast<const T*>(item.x);
  auto* result = reinterpret_cast<T*>(item.result);
  std::vector<Total> totals;
  for (size_t group = 0; group < outer; ++group) {
    totals.assign(inner, 0);
    for (size_t k = 0; k < length; ++k) {
      const size_t start = (group * length + (reverse ? length - 1 - k : k)) * inner;
      for (size_t column = 0, at = start; column < inner; ++column, ++at) {
        totals[column] += x[at];
        result[at] = item.add ? result[at] + T(totals[column]) : T(totals[column]);
      }
    }
  }
}

}  // namespace

void CpuDevice::submit(const Sort& command) {
  with_dtype(command.dtype, [&]<class T>(T) {
    for (const Sort::Item& item : command.items) sort_lines<T>(item);
  });
}

void CpuDevice::submit(const Scan& command) {
  // Unsigned integers wrap around, as NumPy's do. Floats are summed in double precision.
  const auto scan =
      command.dtype == DType::float32 ? scan_lines<float, double> : scan_lines<uint64_t, uint64_t>;
  for (const Scan::Item& item : command.items) scan(item, command.reverse);
}

}  // namespace plait
