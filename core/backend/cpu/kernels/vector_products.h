// Products whose inner side or whose result is one number wide, as in the gradients of a layer
// that gives one score. A tile would spend longer starting and ending than multiplying.
#pragma once

#include "backend/cpu/kernels/packing.h"

namespace plait {
namespace {

// Each row of the result is a multiple of the right side's one row.
void scale_row(const Gemm& product, Window window) {
  const float* row = row_of(product.right, 0) + window.left;
  for (size_t i = window.top; i < window.bottom; ++i) {
    const float factor = product.left_transposed ? product.left[0][i] : *product.left[i];
    const float* addend = product.addend[i];
    float* out = product.out[i] + window.left;
    for_each_vector(window.right - window.left, [=](auto vector) {
      const Vec term = addend ? vector.load(addend + window.left) : Vec{};
      vector.store(out, factor * vector.load(row) + term);
    });
  }
}

// Adds some of the right side's rows, each times its weight, to `sums`.
template <size_t terms>
PLAIT_INLINE void add_weighted(const Gemm& product, size_t first, size_t left, size_t width,
                               float* sums) {
  const float* rows[terms];
  Vec weights[terms];
  for (size_t k = 0; k < terms; ++k) {
    rows[k] = product.right.rows[first + k] + left;
    weights[k] = splat(*product.left[first + k]);
  }
  for_each_vector(width, [&](auto vector) {
    Vec sum = FullVector{vector.at}.load(sums);
    for (size_t k = 0; k < terms; ++k) sum += weights[k] * vector.load(rows[k]);
    FullVector{vector.at}.store(sums, sum);
  });
}

// The result's one row is a weighted sum of scattered rows, which are read where they lie. It is
// taken in layers, so that rounding builds up slowly.
void sum_weighted_rows(const Gemm& product, Window window) {
  constexpr size_t together = 8, layer = 256, strip = 1024;
  const size_t count = product.right.inner;
  for (size_t left = window.left; left < window.right; left += strip) {
    const size_t width = min(strip, window.right - left);
    for (size_t first = 0; first < count;) {
      const float* addend = first == 0 ? product.addend[0] : product.out[0];
      const size_t end = min(count, first + layer);
      float sums[strip];
      for (size_t at = 0; at < width; at += lanes) FullVector{at}.store(sums, Vec{});
      for (; first + together <= end; first += together) {
        add_weighted<together>(product, first, left, width, sums);
      }
      for (; first < end; ++first) add_weighted<1>(product, first, left, width, sums);
      for_each_vector(width, [&](auto vector) {
        const Vec term = addend ? vector.load(addend + left) : Vec{};
        vector.store(product.out[0] + left, vector.load(sums) + term);
      });
    }
  }
}

}  // namespace
}  // namespace plait
