// GPU kernels are compiled from this file too, so it includes no other.
#pragma once

namespace plait {

// What every back end implements. A truth value is 0 or 1.
enum class Opcode : unsigned char {
  input,
  constant,
  random,  // Uniform in [0, 1): a function of an int64 input, the key, and the element's position.
  negate,
  absolute,
  square_root,
  exp,
  expm1,
  log,
  log1p,
  tanh,
  sigmoid,
  erf,
  gelu,
  log_gamma,
  sin,
  cos,
  floor,
  add,
  subtract,
  multiply,
  divide,
  power,
  floor_divide,  // This and the next follow NumPy.
  remainder,
  maximum,  // This and the next give NaN if either operand is NaN.
  minimum,
  less,
  less_equal,
  equal,
  tanh_gradient,  // This and the next take the function's result, and that result's gradient.
  sigmoid_gradient,
  gelu_gradient,  // It takes the function's operand, and its result's gradient.
  select,
};

constexpr unsigned operand_count(Opcode opcode) {
  return opcode <= Opcode::random  ? 0
         : opcode <= Opcode::floor ? 1
                                   : 2 + (opcode == Opcode::select);
}

}  // namespace plait
