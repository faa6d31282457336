// Arithmetic on single elements, as data. An elementwise function and its derivative are written
// once in this form. The fusing pass combines them, and each back end interprets or compiles them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "backend/opcode.h"

namespace plait {

struct Instruction {
  Opcode opcode;
  uint8_t output;        // One more than the number of the only output that it gives, or else 0.
  uint16_t result;       // A register.
  uint16_t operands[3];  // Registers.
  uint16_t input;        // For `input` and `random`.
  float constant;
  uint32_t needed_by;  // A bit for each output that depends on it.
};

// Straight-line code from some inputs to some outputs. Its constants come first, and no other
// instruction writes to their registers.
struct ScalarExpression {
  static constexpr size_t most_outputs = 32;
  static constexpr size_t most_registers = 256;

  std::vector<Instruction> code;
  // The builder's numbers of the inputs that the code reads. An instruction names a position here.
  std::vector<uint16_t> inputs;
  std::vector<uint16_t> outputs;  // Registers.
};

class ExpressionBuilder;

// A number in an expression that is being built. Operators on it add instructions.
struct Scalar {
  ExpressionBuilder* builder = nullptr;
  uint16_t index = 0;

  explicit operator bool() const { return builder != nullptr; }
};

// A Scalar, or a constant that stands where one is expected.
struct Term {
  Term(Scalar scalar) : scalar(scalar) {}
  Term(double constant) : constant(float(constant)) {}

  Scalar scalar;
  float constant = 0;
};

class ExpressionBuilder {
 public:
  Scalar input(size_t number) { return add({.opcode = Opcode::input, .input = uint16_t(number)}); }
  Scalar constant(float value) { return add({.opcode = Opcode::constant, .constant = value}); }
  // Gives the earlier Scalar if the same instruction has been added before.
  Scalar add(Instruction instruction);
  const Instruction& operator[](Scalar scalar) const { return code_[scalar.index]; }

  // Leaves out what no output needs, and assigns registers.
  ScalarExpression finish(std::span<const Scalar> outputs) const;

 private:
  std::vector<Instruction> code_;  // Their operands are positions in this list.
};

// At least one of the terms must be a Scalar.
Scalar apply(Opcode opcode, std::initializer_list<Term> terms);
// `key` must be an input.
Scalar random_uniform(Scalar key);

inline Scalar operator-(Scalar x) { return apply(Opcode::negate, {x}); }
inline Scalar abs(Scalar x) { return apply(Opcode::absolute, {x}); }
inline Scalar sqrt(Scalar x) { return apply(Opcode::square_root, {x}); }
inline Scalar exp(Scalar x) { return apply(Opcode::exp, {x}); }
inline Scalar log(Scalar x) { return apply(Opcode::log, {x}); }
inline Scalar expm1(Scalar x) { return apply(Opcode::expm1, {x}); }
inline Scalar log1p(Scalar x) { return apply(Opcode::log1p, {x}); }
inline Scalar tanh(Scalar x) { return apply(Opcode::tanh, {x}); }
inline Scalar sigmoid(Scalar x) { return apply(Opcode::sigmoid, {x}); }
inline Scalar sin(Scalar x) { return apply(Opcode::sin, {x}); }
inline Scalar cos(Scalar x) { return apply(Opcode::cos, {x}); }
inline Scalar floor(Scalar x) { return apply(Opcode::floor, {x}); }
inline Scalar operator+(Term a, Term b) { return apply(Opcode::add, {a, b}); }
inline Scalar operator-(Term a, Term b) { return apply(Opcode::subtract, {a, b}); }
inline Scalar operator*(Term a, Term b) { return apply(Opcode::multiply, {a, b}); }
inline Scalar operator/(Term a, Term b) { return apply(Opcode::divide, {a, b}); }
inline Scalar power(Term a, Term b) { return apply(Opcode::power, {a, b}); }
inline Scalar floor_divide(Term a, Term b) { return apply(Opcode::floor_divide, {a, b}); }
inline Scalar remainder(Term a, Term b) { return apply(Opcode::remainder, {a, b}); }
inline Scalar maximum(Term a, Term b) { return apply(Opcode::maximum, {a, b}); }
inline Scalar minimum(Term a, Term b) { return apply(Opcode::minimum, {a, b}); }
inline Scalar operator<(Term a, Term b) { return apply(Opcode::less, {a, b}); }
inline Scalar operator>(Term a, Term b) { return b < a; }
inline Scalar operator<=(Term a, Term b) { return apply(Opcode::less_equal, {a, b}); }
inline Scalar operator>=(Term a, Term b) { return b <= a; }
inline Scalar equal(Term a, Term b) { return apply(Opcode::equal, {a, b}); }
inline Scalar select(Scalar condition, Term a, Term b) {
  return apply(Opcode::select, {condition, a, b});
}

}  // namespace plait
