// Copies and sums.
#pragma once

#include "backend/cpu/kernels/simd.h"

namespace plait {
namespace {

void copy_or_add(const float* x, Destination to, size_t count) {
  for_each_vector(count, [=](auto vector) { store_or_add(to, vector, vector.load(x)); });
}

void transpose_matrix(const float* from, int64_t from_stride, Destination to, int64_t to_stride,
                      size_t rows, size_t columns) {
  // A band of this many rows fills whole cache lines of the result.
  constexpr size_t band = 16;
  const auto source = [=](size_t i, size_t j) { return from + int64_t(i) * from_stride + j; };
  const auto target = [=](size_t i, size_t j) { return to.data + int64_t(j) * to_stride + i; };
  const auto one_by_one = [=](size_t top, size_t bottom, size_t left) {
    for (size_t i = top; i < bottom; ++i) {
      for (size_t j = left; j < columns; ++j) {
        *target(i, j) = to.overwrite ? *source(i, j) : *target(i, j) + *source(i, j);
      }
    }
  };
  const size_t bottom = rows - rows % 4, right = columns - columns % 4;
  for (size_t top = 0; top < bottom; top += band) {
    for (size_t j = 0; j < right; j += 4) {
      for (size_t i = top; i < min(bottom, top + band); i += 4) {
        Quad square[4], before;
        for (size_t k = 0; k < 4; ++k) __builtin_memcpy(&square[k], source(i + k, j), sizeof(Quad));
        transpose(square);
        for (size_t k = 0; k < 4; ++k) {
          if (!to.overwrite) {
            __builtin_memcpy(&before, target(i, j + k), sizeof(Quad));
            square[k] += before;
          }
          __builtin_memcpy(target(i, j + k), &square[k], sizeof(Quad));
        }
      }
    }
  }
  one_by_one(0, bottom, right);
  one_by_one(bottom, rows, 0);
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

}  // namespace
}  // namespace plait
