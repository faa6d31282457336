#include "backend/commands.h"

#include "base/error.h"

namespace plait {

void check_indices(std::span<const int64_t> indices, size_t length, bool wraps) {
  const auto high = int64_t(length), low = wraps ? -high : 0;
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
