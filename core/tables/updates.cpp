#include "tables/updates.h"

#include "base/error.h"

namespace plait::tables {

UpdateKernel rule_named(std::string_view name) {
  const size_t rule = find_update_rule(name);
  return {update_rules[rule].states, kernels().update[rule].apply};
}

void expect_size(size_t expected, size_t got) {
  if (got != expected) fail(Fault::value, "expected ", expected, " elements, got ", got);
}

RepeatedRows::RepeatedRows(std::span<const uint32_t> numbers, size_t row_count)
    : next(numbers.size(), IdIndex::absent), is_first(numbers.size(), true) {
  IdIndex last_positions;
  last_positions.reserve(2 * numbers.size());  // With room to spare, probes seldom collide.
  for (size_t i = 0; i < numbers.size(); ++i) {
    if (numbers[i] >= row_count) {
      fail(Fault::index, "expected a row below ", row_count, ", got ", numbers[i]);
    }
    uint32_t& last = last_positions[numbers[i]];
    if (last != IdIndex::absent) {
      next[last] = uint32_t(i);
      is_first[i] = false;
    }
    last = uint32_t(i);
  }
}

void DenseBlock::update(const Coefficients& coefficients, std::span<const float> gradient) const {
  expect_size(rows * width, gradient.size());
  Update::Run run{arrays[0], arrays[0], gradient.data(), {}, gradient.size()};
  for (size_t s = 0; s < rule.states; ++s) run.state[s] = arrays[s + 1];
  FlushDenormals flush;
  rule.apply(coefficients, run);
}

void DenseBlock::update(const Coefficients& coefficients, std::span<const uint32_t> numbers,
                        std::span<const float> gradients) const {
  update_rows(rule, coefficients, numbers, gradients, rows, width,
              [&](size_t number, size_t array) { return arrays[array] + number * width; });
}

}  // namespace plait::tables
