// Update rules, applied in place to a parameter server's tables. Each function allocates all that
// it needs before it writes, so one that throws has changed nothing.
#pragma once

#include <algorithm>
#include <span>
#include <string_view>

#include "backend/cpu/kernels/kernels.h"
#include "base/float_mode.h"
#include "tables/id_index.h"

namespace plait::tables {

struct UpdateKernel {
  size_t states;
  void (*apply)(const Coefficients&, const Update::Run&);
};

UpdateKernel rule_named(std::string_view name);
void expect_size(size_t expected, size_t got);

inline void prefetch_row(const float* row, size_t floats) {
  for (size_t at = 0; at < std::min<size_t>(floats, 256); at += 16) prefetch(row + at);
}

// Links the positions in a list of row numbers that name the same row.
struct RepeatedRows {
  RepeatedRows(std::span<const uint32_t> numbers, size_t row_count);

  std::vector<uint32_t> next;  // The next position with the same row, or `IdIndex::absent`.
  std::vector<bool> is_first;
};

// Applies the rule once to each row in `numbers`, with the sum of its gradients in their order.
// `array_row(number, 0)` is the address of a row's weights, and 1 and up are those of its state.
template <class ArrayRow>
void update_rows(const UpdateKernel& rule, const Coefficients& coefficients,
                 std::span<const uint32_t> numbers, std::span<const float> gradients,
                 size_t row_count, size_t width, ArrayRow array_row) {
  expect_size(numbers.size() * width, gradients.size());
  const RepeatedRows repeats(numbers, row_count);
  std::vector<float> sum(width);
  FlushDenormals flush;
  for (size_t i = 0; i < numbers.size(); ++i) {
    for (size_t s = 0; s <= rule.states && i + prefetch_distance < numbers.size(); ++s) {
      prefetch_row(array_row(numbers[i + prefetch_distance], s), width);
    }
    if (!repeats.is_first[i]) continue;
    float* weights = array_row(numbers[i], 0);
    Update::Run run{weights, weights, gradients.data() + i * width, {}, width};
    for (size_t s = 0; s < rule.states; ++s) run.state[s] = array_row(numbers[i], s + 1);
    for (size_t j = repeats.next[i]; j != IdIndex::absent; j = repeats.next[j]) {
      const float* term = gradients.data() + j * width;
      for (size_t k = 0; k < width; ++k) sum[k] = run.gradient[k] + term[k];
      run.gradient = sum.data();
    }
    rule.apply(coefficients, run);
  }
}

// A shard's part of a dense table: a matrix of weights, and one more for each of the rule's states.
struct DenseBlock {
  void update(const Coefficients& coefficients, std::span<const float> gradient) const;
  void update(const Coefficients& coefficients, std::span<const uint32_t> numbers,
              std::span<const float> gradients) const;

  const UpdateKernel rule;
  size_t rows, width;
  std::vector<float*> arrays;  // The weights come first.
};

}  // namespace plait::tables
