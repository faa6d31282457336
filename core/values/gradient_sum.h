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

// Terms wait until they are as large as the one before them, and are then added to it all at once.
// Adding each as it came would copy the growing list of rows every time. Few ever wait, so a sum
// is cheap to copy.
class GradientSum {
 public:
  bool empty() const { return terms_.empty(); }
  void add(GradientTerm term);
  void add(const GradientSum& other, double factor);
  // It must not be empty.
  const GradientTerm& total();
  size_t bytes() const;

 private:
  void add_up_from(size_t first);

  std::vector<GradientTerm> terms_;
};

}  // namespace plait
