#pragma once

#include <array>
#include <string_view>

#include "backend/expression.h"

namespace plait {

// A function of a few numbers, with its derivative. Each becomes an elementwise primitive.
struct Function {
  // Which dtypes it takes and gives.
  enum class Typing {
    real,        // float32.
    arithmetic,  // The same, but integers stay integers.
    comparison,  // Any one dtype, giving bool.
    logical,     // bool.
    selection,   // A bool, and then any one dtype.
    any,         // Any one dtype.
    keyed,       // float32, but for the last operand, which is the int64 key of a random draw.
  };
  using Scalars = std::array<Scalar, 3>;

  const char* name;
  size_t arity;
  Typing typing;
  Scalar (*value)(Scalars x);
  // What flows into each operand, given the result `y` and its gradient `dy`. Null if nothing does.
  Scalars (*gradients)(Scalars x, Scalar y, Scalar dy);
};

std::span<const Function> all_functions();
const Function& function_named(std::string_view name);

}  // namespace plait
