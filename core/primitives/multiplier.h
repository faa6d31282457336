#pragma once

#include <vector>

#include "values/array.h"

namespace plait {

// Gathers rows that meet the same matrix, wherever they lie, and multiplies them in one call.
class Multiplier {
 public:
  // The calling thread's own, emptied. It keeps its lists and its scratch memory.
  static Multiplier& start();

  void add_row(const float* left, float* out, const float* addend) {
    left_.push_back(left);
    out_.push_back(out);
    addend_.push_back(addend);
  }
  // Some rows of the result coincide, or else overlap in part.
  void note_overlap(bool in_part) {
    distinct_rows_ = false;
    aligned_rows_ = aligned_rows_ && !in_part;
  }
  // Multiplies the rows so far by `right`, which may be the whole of `stored`.
  void multiply_rows(Matrix right, const Array* stored);

  void add_outer_product(const float* left, const float* right) {
    left_.push_back(left);
    right_.push_back(right);
  }
  // Pours the sum of the outer products so far, a matrix of `rows` by `columns`, into `sink`.
  void sum_outer_products(size_t rows, size_t columns, Sink sink);

 private:
  void run(const Product& product);
  void clear();

  std::vector<const float*> left_, right_, addend_;
  std::vector<float*> out_;
  bool distinct_rows_ = true;
  bool aligned_rows_ = true;
};

}  // namespace plait
