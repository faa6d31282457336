#include "backend/commands.h"

#include "base/error.h"

namespace plait {

void check_indices(std::span<const int64_t> indices, size_t length, bool wraps) {
  const auto high = int64_t(length), low = wraps ? -high : 0;
  // One of these differences is negative if an index is out of range. Whole groups become vectors.
  constexpr size_t group = 16;
  for (; indices.size() >= group; indices = indices.subspan(group)) {
    uint64_t signs = 0;
    for (size_t k = 0; k < group; ++k) {
      signs |= (uint64_t(indices[k]) - low) | (high - 1 - uint64_t(indices[k]));
    }
    if (signs >> 63) break;
  }
  for (int64_t index : indices) {
    if (index >= low && index < high) continue;
    if (high == 0) fail(Fault::index, "expected an axis with elements, got an empty one");
    fail(Fault::index, "expected an index from ", low, " to ", high - 1, ", got ", index);
  }
}

void refuse_zero_divisor() { fail(Fault::value, "expected a divisor other than zero"); }

void refuse_conversion_to_int64() {
  fail(Fault::value, "expected numbers that fit int64, got NaN, infinity or a larger one");
}

void refuse_integer_power() {
  fail(Fault::value,
       "expected a power of integers to fit int64, got a negative exponent or a larger result; "
       "convert the base with astype(float)");
}

size_t find_update_rule(std::string_view name) {
  for (const UpdateRule& rule : update_rules) {
    if (name == rule.name) return size_t(&rule - update_rules);
  }
  fail(Fault::value, "expected the name of an update rule, got '", name, "'");
}

}  // namespace plait
