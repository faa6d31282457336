#include "graph/primitive.h"

#include "base/error.h"

namespace plait {

void Signature::expect(size_t least_operands, size_t most_operands, size_t attribute_count) const {
  const size_t count = operands.size();
  if (count < least_operands || count > most_operands) {
    const size_t nearest = std::clamp(count, least_operands, most_operands);
    const char* bound = count < least_operands ? "at least " : "at most ";
    fail(Fault::value, "expected ", least_operands == most_operands ? "" : bound, nearest,
         nearest == 1 ? " tensor" : " tensors", ", got ", count);
  }
  if (attributes.size() != attribute_count) {
    fail(Fault::type, "expected ", attribute_count, " settings, got ", attributes.size());
  }
}

}  // namespace plait
