// Copies and sums.
#pragma once

#include "backend/cpu/kernels/simd.h"

namespace plait {
namespace {

PLAIT_INLINE void copy_or_add(const float* x, Destination to, size_t count) {
  if (to.overwrite) {
    for_each_vector(count, [=](auto vector) { vector.store(to.data, vector.load(x)); });
  } else {
    for_each_vector(count, [=](auto vector) { store_or_add({to.data}, vector, vector.load(x)); });
  }
}

// The members of a batch lie apart, where the processor would not think of looking. So the start of
// the one that comes this much later is fetched meanwhile.
constexpr size_t members_ahead = 4, floats_ahead = 256;

void transpose_matrix(const float* from, int64_t from_stride, Destination to, int64_t to_stride,
                      size_t rows, size_t columns) {
  // A band of this many rows fills several cache lines of each row of the result.
  constexpr size_t band = 64;
  for (size_t top = 0; top < rows; top += band) {
    for (size_t j = 0; j < columns; j += lanes) {
      for (size_t i = top; i < min(rows, top + band); i += lanes) {
        const float* source = from + int64_t(i) * from_stride + j;
        const Destination target{to.data + int64_t(j) * to_stride + i, to.overwrite};
        const auto square = [=](size_t height, size_t width, auto across,
                                auto down) __attribute__((always_inline)) {
          transpose_part(
              height, width, [=](int64_t k) { return across.load(source + k * from_stride); },
              [=](int64_t k, Vec v) {
                store_or_add({target.data + k * to_stride, target.overwrite}, down, v);
              });
        };
        const size_t height = min(lanes, rows - i), width = min(lanes, columns - j);
        height == lanes&& width == lanes
            ? square(lanes, lanes, FullVector{0}, FullVector{0})
            : square(height, width, AnyVector{width}, AnyVector{height});
      }
    }
  }
}

double sum(const float* x, size_t count) {
  return sum_of(count, [=](auto vector) { return vector.load(x); });
}

// Finite exactly when every element is.
double sum_squares(const float* x, size_t count) {
  double squares = sum_of(count, [=](auto vector) {
    __builtin_prefetch(x + vector.at + 512);
    return vector.load(x) * vector.load(x);
  });
  if (squares == infinity) {
    squares = 0;
    for (size_t i = 0; i < count; ++i) squares += double(x[i]) * x[i];
  }
  return squares;
}

// A few rows at a time are added in floats, and their totals in doubles, so that a sum of millions
// is as accurate as one of a few.
void sum_rows(Rows rows, size_t width, Destination total) {
  using Doubles = double __attribute__((vector_size(8 * lanes)));
  constexpr size_t few = 8, strip = 1024;
  const auto row_at = [&](size_t at) {
    return (rows.listed ? rows.listed[at] : rows.first + int64_t(at) * rows.stride) + rows.skipped;
  };
  if (rows.count == 1) return copy_or_add(row_at(0), total, width);
  const auto for_each_sum = [&](size_t first, size_t left, size_t columns, auto use) {
    const size_t count = min(few, rows.count - first);
    const float* row[few] = {};
    for (size_t k = 0; k < count; ++k) row[k] = row_at(first + k) + left;
    const auto sum_first = [&](size_t terms) __attribute__((always_inline)) {
      for_each_vector(columns, [&](auto vector) {
        Vec partial{};
        for (size_t k = 0; k < terms; ++k) partial += vector.load(row[k]);
        use(vector, partial);
      });
    };
    // With a constant number of terms, the compiler unrolls the inner loop.
    count == few ? sum_first(few) : sum_first(count);
  };
  if (rows.count <= few) {
    return for_each_sum(0, 0, width, [=](auto vector, Vec v) { store_or_add(total, vector, v); });
  }
  for (size_t left = 0; left < width; left += strip) {
    const size_t columns = min(strip, width - left);
    Doubles totals[strip / lanes];
    for (size_t at = 0; at < columns; at += lanes) totals[at / lanes] = Doubles{};
    for (size_t first = 0; first < rows.count; first += few) {
      for_each_sum(first, left, columns, [&](auto vector, Vec partial) {
        totals[vector.at / lanes] += __builtin_convertvector(partial, Doubles);
      });
    }
    for_each_vector(columns, [&](auto vector) {
      store_or_add({total.data + left, total.overwrite}, vector,
                   __builtin_convertvector(totals[vector.at / lanes], Vec));
    });
  }
}

void sums(const Sum::Item* items, size_t count, const float* const* terms) {
  for (size_t at = 0; at < count; terms += items[at++].count) {
    if (at + members_ahead < count) {
      const Sum::Item& soon = items[at + members_ahead];
      fetch(soon.total.data, min(soon.width, floats_ahead));
    }
    const Sum::Item item = items[at];
    item.count == 1 ? copy_or_add(*terms, item.total, item.width)
                    : sum_rows({terms, nullptr, 0, item.count}, item.width, item.total);
  }
}

// Where the steps are constants, the compiler uses vectors.
PLAIT_INLINE void copy_elements(const float* x, int64_t from_step, Destination to, int64_t to_step,
                                int64_t count) {
  for (int64_t k = 0; k < count; ++k) {
    float& element = to.data[k * to_step];
    element = to.overwrite ? x[k * from_step] : element + x[k * from_step];
  }
}

[[gnu::noinline]] void copy_block(const Copy::Block& block) {
  const auto* from = reinterpret_cast<const float*>(block.from);
  const Destination to{reinterpret_cast<float*>(block.to), !block.add};
  const int64_t from_stride = block.from_strides.row, from_step = block.from_strides.element;
  const int64_t to_stride = block.to_strides.row, to_step = block.to_strides.element;
  const int64_t rows = block.rows, width = block.width;
  const auto by_rows = [=](auto copy_row) __attribute__((always_inline)) {
    for (int64_t row = 0; row < rows; ++row) {
      copy_row(from + row * from_stride, Destination{to.data + row * to_stride, to.overwrite});
    }
  };
  const auto by_elements = [=](int64_t from_step, int64_t to_step) __attribute__((always_inline)) {
    by_rows([=](const float* x, Destination y)
                __attribute__((always_inline)) { copy_elements(x, from_step, y, to_step, width); });
  };
  // A very narrow block goes a column at a time, in bands that stay in cache.
  if (constexpr int64_t band = 1024; width < 4 && rows >= 8 && to_stride != 0) {
    for (int64_t top = 0; top < rows; top += band) {
      for (int64_t column = 0; column < width; ++column) {
        copy_elements(from + top * from_stride + column * from_step, from_stride,
                      {to.data + top * to_stride + column * to_step, to.overwrite}, to_stride,
                      int64_t(min(band, rows - top)));
      }
    }
  } else if (from_step == 1 && to_step == 1) {
    if (to_stride == 0) return sum_rows({nullptr, from, from_stride, block.rows}, width, to);
    by_rows([=](const float* x, Destination y) { copy_or_add(x, y, width); });
  } else if (from_step == 1 && to_step == 0) {
    double total = 0;
    for (int64_t row = 0; row < rows; ++row) {
      total += sum(from + row * from_stride, width);
      if (to_stride == 0 && row + 1 < rows) continue;
      to.data[row * to_stride] += float(total);
      total = 0;
    }
  } else if (from_step == 0 && to_step == 1 && width > 0) {
    by_rows([=](const float* x, Destination y) {
      for_each_vector(width, [y, v = splat(*x)](auto vector) { store_or_add(y, vector, v); });
    });
  } else if (from_stride == 1 && to_step == 1 && to_stride >= width) {
    transpose_matrix(from, from_step, to, to_stride, width, rows);
  } else if (from_step == 1 && to_stride == 1 && to_step >= rows) {
    transpose_matrix(from, from_stride, to, to_step, rows, width);
  } else if (from_step == -1 && to_step == 1) {
    by_elements(-1, 1);
  } else if (from_step == 1 && to_step == -1) {
    by_elements(1, -1);
  } else {
    by_elements(from_step, to_step);
  }
}

void copy_blocks(const Copy::Block* blocks, size_t count) {
  for (size_t at = 0; at < count; ++at) {
    const Copy::Block& block = blocks[at];
    if (block.rows != 1 || block.from_strides.element != 1 || block.to_strides.element != 1) {
      copy_block(block);
      continue;
    }
    if (at + members_ahead < count) {
      const Copy::Block& soon = blocks[at + members_ahead];
      for (const std::byte* side : {soon.from, static_cast<const std::byte*>(soon.to)}) {
        fetch(reinterpret_cast<const float*>(side), min(soon.width, floats_ahead));
      }
    }
    copy_or_add(reinterpret_cast<const float*>(block.from),
                {reinterpret_cast<float*>(block.to), !block.add}, block.width);
  }
}

}  // namespace
}  // namespace plait
