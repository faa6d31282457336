#pragma once

#include <optional>

#include "values/array.h"

namespace plait {

// A matrix's gradient as the sum of a few outer products, one for each row that met the matrix.
// Forming it inside the update spares a large matrix the passes that write, measure and read it.
class Factors {
 public:
  static bool are_worth_keeping(size_t count, size_t rows, size_t columns);

  // Copies the vectors, which are on the host.
  Factors(std::span<const float* const> left, std::span<const float* const> right, size_t rows,
          size_t columns);

  OuterProducts view() const;
  void form(float* matrix) const;
  // That of the matrix, or nothing if it cannot be had accurately without forming the matrix.
  std::optional<double> sum_squares() const;

 private:
  Array left_, right_;  // A row of each for each outer product.
};

}  // namespace plait
