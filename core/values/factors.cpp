#include "values/factors.h"

#include "base/float_mode.h"

namespace plait {
namespace {

const float* row_at(const Array& matrix, size_t row) {
  return matrix.data() + row * size_t(matrix.type.shape[1]);
}

// The dot products of the rows with each other, up to the diagonal.
std::vector<float> gram_matrix(const Array& factor) {
  constexpr size_t band = 6;
  const auto count = size_t(factor.type.shape[0]), width = size_t(factor.type.shape[1]);
  std::vector<float> gram(count * count);
  Product& product = new_command<Product>();
  for (size_t top = 0; top < count; top += band) {
    const size_t bottom = std::min(count, top + band);
    product.groups.push_back(
        {bottom - top, {Matrix::transposed, width, bottom, factor.data(), width}});
    for (size_t i = top; i < bottom; ++i) {
      product.add_row(row_at(factor, i), &gram[i * count], nullptr);
    }
  }
  host().submit(product);
  return gram;
}

}  // namespace

// The matrix must be too large to stay in cache, and its norm cheaper from the factors.
bool Factors::are_worth_keeping(size_t count, size_t rows, size_t columns) {
  constexpr size_t smallest_matrix = 1 << 18, work_per_element = 16;
  return rows * columns >= smallest_matrix && count > 0 && count <= OuterProducts::most &&
         std::min(rows, columns) >= 64 &&
         count * count * (rows + columns) <= work_per_element * rows * columns;
}

Factors::Factors(std::span<const float* const> left, std::span<const float* const> right,
                 size_t rows, size_t columns)
    : left_(Type({int64_t(left.size()), int64_t(rows)})),
      right_(Type({int64_t(right.size()), int64_t(columns)})) {
  for (size_t k = 0; k < left.size(); ++k) {
    std::copy_n(left[k], rows, left_.data() + k * rows);
    std::copy_n(right[k], columns, right_.data() + k * columns);
  }
}

OuterProducts Factors::view() const {
  return {left_.data(), right_.data(), size_t(left_.type.shape[0]), size_t(left_.type.shape[1]),
          size_t(right_.type.shape[1])};
}

void Factors::form(float* matrix) const {
  const OuterProducts factors = view();
  Product product;  // The thread's own may be half built, by whoever wants the matrix.
  product.groups.push_back({factors.rows, {Matrix::scattered, factors.count, factors.columns}});
  product.add_result_rows({matrix, true}, factors.rows, factors.columns);
  for (size_t k = 0; k < factors.count; ++k) {
    product.left.push_back(row_at(left_, k));
    product.right_rows.push_back(row_at(right_, k));
  }
  const FlushDenormals flush;
  host().submit(product);
}

// It is the sum of the elementwise product of the factors' Gram matrices. Its rounding error goes
// by the terms on the diagonal, so it is no good if the outer products nearly cancel. Nor is it if
// the factors' squares leave the range of a float, or the matrix might.
std::optional<double> Factors::sum_squares() const {
  constexpr double underflow = 1e-28, overflow = 1e60, most_cancellation = 16;
  const std::vector<float> left = gram_matrix(left_), right = gram_matrix(right_);
  const size_t count = view().count;
  double total = 0, diagonal = 0;
  for (size_t i = 0; i < count; ++i) {
    const size_t own = i * count + i;
    for (size_t at = i * count; at < own; ++at) total += 2.0 * left[at] * right[at];
    total += double(left[own]) * right[own];
    diagonal += (left[own] + underflow) * (right[own] + underflow);
  }
  if (total < overflow && total * most_cancellation >= diagonal) return total;
  return std::nullopt;
}

}  // namespace plait
