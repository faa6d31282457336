// Products whose inner side or whose result is one number wide, as in the gradients of a layer
// that gives one score. A tile would spend longer starting and ending than multiplying.
#pragma once

#include "backend/cpu/kernels/product/packing.h"

namespace plait {
namespace {

// A sum is taken in layers of about equal depth, so that rounding builds up slowly.
constexpr size_t block_depth = 256;
PLAIT_INLINE size_t layers_of(size_t inner) {
  return inner == 0 ? 1 : (inner + block_depth - 1) / block_depth;
}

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
    rows[k] = row_of(product.right, first + k) + left;
    weights[k] =
        splat(product.left_transposed ? *product.left[first + k] : product.left[0][first + k]);
  }
  for_each_vector(width, [&](auto vector) {
    Vec sum = FullVector{vector.at}.load(sums);
    for (size_t k = 0; k < terms; ++k) sum += weights[k] * vector.load(rows[k]);
    FullVector{vector.at}.store(sums, sum);
  });
}

// The result's one row is a weighted sum of the right side's, which are read where they lie, each
// from end to end. It has the layers of any other product, and so the same bits.
void sum_weighted_rows(const Gemm& product, Window window) {
  constexpr size_t together = 8, strip = 1024;
  const size_t count = product.right.inner, layers = layers_of(count);
  for (size_t left = window.left; left < window.right; left += strip) {
    const size_t width = min(strip, window.right - left);
    for (size_t first = 0, layer = 0; layer < layers; ++layer) {
      const float* addend = first == 0 ? product.addend[0] : product.out[0];
      const size_t end = count * (layer + 1) / layers;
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
