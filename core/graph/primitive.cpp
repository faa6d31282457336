#include "graph/primitive.h"

#include "base/error.h"

namespace plait {

void Signature::expect_operands(size_t least, size_t most) const {
  const size_t count = operands.size(), nearest = std::clamp(count, least, most);
  if (count == nearest) return;
  const char* bound = count < least ? "at least " : "at most ";
  fail(Fault::value, "expected ", least == most ? "" : bound, nearest,
       nearest == 1 ? " tensor" : " tensors", ", got ", count);
}

}  // namespace plait
