// Adding up one parameter's gradients, in time proportional to their total size.
#pragma once

#include <span>
#include <vector>

#include "values/array.h"

namespace plait {

// A gradient of a whole parameter, or of some of its rows.
struct GradientTerm {
  std::shared_ptr<Array> rows;  // Null if whole. Otherwise ascending row numbers, on the host.
  std::shared_ptr<Array> values;
  double sum_squares = 0;
};

// The sum of at least one term. It is whole if any of them is.
GradientTerm add_terms(std::span<const GradientTerm> terms);

// Terms wait until they are as large as the sum so far, and are then added all at once. Adding each
// as it came would copy the growing list of rows every time.
class GradientSum {
 public:
  bool empty() const { return !sum_.values; }
  void add(GradientTerm term);
  // It must not be empty.
  const GradientTerm& total();

 private:
  GradientTerm sum_;
  std::vector<GradientTerm> waiting_;
  size_t waiting_bytes_ = 0;
};

}  // namespace plait
