// Interprets an expression on integers or bools, one instruction at a time over a tile of a row.
#pragma once

#include "backend/cpu/kernels/simd.h"

namespace plait {
namespace {

int64_t divide_rounding_down(int64_t a, int64_t b) {
  if (b == 0) refuse_zero_divisor();
  if (b == -1) return int64_t(-uint64_t(a));
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

int64_t integer_power(int64_t base, int64_t exponent) {
  if (exponent < 0) refuse_integer_power();
  int64_t result = 1;
  for (; exponent > 0; exponent /= 2) {
    if (exponent % 2 && __builtin_mul_overflow(result, base, &result)) refuse_integer_power();
    if (exponent > 1 && __builtin_mul_overflow(base, base, &base)) refuse_integer_power();
  }
  return result;
}

// T is int64_t, or a byte if every argument is a bool.
template <class T>
class IntegerInterpreter {
 public:
  IntegerInterpreter(const MapTask& task, float* scratch)
      : task_(task), scratch_(reinterpret_cast<T*>(scratch)) {
    registers_[0] = scratch_;  // An instruction's unused operands name this one.
  }

  void run() {
    arguments_ = task_.arguments;
    for (size_t at = 0; at < task_.block_count; ++at, arguments_ += task_.inputs + task_.outputs) {
      const Map::Block& block = task_.blocks[at];
      for (row_ = 0; row_ < block.rows; ++row_) {
        for (column_ = 0; column_ < block.width; column_ += tile_size) {
          run_tile(min(tile_size, block.width - column_));
        }
      }
    }
  }

 private:
  static constexpr size_t tile_size = 2048 / sizeof(T);
  static_assert(ScalarExpression::most_registers * tile_size * sizeof(T) <= scratch_floats * 4);

  // The result may be one of the operands, but overlaps none in any other way.
  PLAIT_INLINE static void fill(auto* result, size_t count, auto value) {
    PLAIT_INDEPENDENT
    for (size_t k = 0; k < count; ++k) result[k] = value(k);
  }

  template <class Stored>
  Stored* elements(size_t number) const {
    const Map::Argument& argument = arguments_[number];
    return reinterpret_cast<Stored*>(argument.data) + row_ * argument.row_stride +
           (argument.repeated ? 0 : column_);
  }
  bool is_bool(size_t number) const {
    return sizeof(T) == 1 || task_.dtypes[number] != DType::int64;
  }

  void run_tile(size_t count) {
    for (size_t at = 0; at < task_.code_length; ++at) {
      const Instruction& instruction = task_.code[at];
      T* tile = scratch_ + instruction.result * tile_size;
      registers_[instruction.result] = instruction.opcode == Opcode::input
                                           ? load(instruction.input, tile, count)
                                           : compute(instruction, tile, count);
    }
    for (size_t output = 0, number = task_.inputs; output < task_.outputs; ++output, ++number) {
      const T* from = registers_[task_.output_registers[output]];
      is_bool(number)
          ? fill(elements<uint8_t>(number), count, [=](size_t k) { return from[k] != 0; })
          : fill(elements<T>(number), count, [=](size_t k) { return from[k]; });
    }
  }

  const T* load(size_t number, T* tile, size_t count) const {
    if (arguments_[number].repeated) {
      const T value = is_bool(number) ? *elements<uint8_t>(number) : *elements<T>(number);
      fill(tile, count, [=](size_t) { return value; });
    } else if (is_bool(number) && sizeof(T) > 1) {
      fill(tile, count, [from = elements<uint8_t>(number)](size_t k) { return from[k]; });
    } else {
      return elements<T>(number);
    }
    return tile;
  }

  // Sums and products wrap around, as NumPy's do.
  const T* compute(const Instruction& instruction, T* tile, size_t count) const {
    const T *a = registers_[instruction.operands[0]], *b = registers_[instruction.operands[1]];
    const T* c = registers_[instruction.operands[2]];
    const auto constant = T(instruction.constant);
#define PLAIT_CASE(opcode, value)                          \
  case Opcode::opcode:                                     \
    fill(tile, count, [=](size_t k) { return T(value); }); \
    return tile;
    switch (instruction.opcode) {
      PLAIT_CASE(constant, constant)
      PLAIT_CASE(add, uint64_t(a[k]) + uint64_t(b[k]))
      PLAIT_CASE(subtract, uint64_t(a[k]) - uint64_t(b[k]))
      PLAIT_CASE(multiply, uint64_t(a[k]) * uint64_t(b[k]))
      PLAIT_CASE(power, integer_power(a[k], b[k]))
      PLAIT_CASE(floor, a[k])
      PLAIT_CASE(floor_divide, divide_rounding_down(a[k], b[k]))
      PLAIT_CASE(remainder, uint64_t(a[k]) - uint64_t(divide_rounding_down(a[k], b[k])) * b[k])
      PLAIT_CASE(maximum, a[k] > b[k] ? a[k] : b[k])
      PLAIT_CASE(minimum, a[k] < b[k] ? a[k] : b[k])
      PLAIT_CASE(less, a[k] < b[k])
      PLAIT_CASE(less_equal, a[k] <= b[k])
      PLAIT_CASE(equal, a[k] == b[k])
      PLAIT_CASE(select, (b[k] & -T(a[k] != 0)) | (c[k] & -T(a[k] == 0)))
      default:
        refuse_integer_operands();
    }
#undef PLAIT_CASE
  }

  const MapTask& task_;
  T* const scratch_;
  const T* registers_[ScalarExpression::most_registers];
  const Map::Argument* arguments_;
  size_t row_, column_;
};

void map_integers(const MapTask& task, float* scratch) {
  bool only_bools = true;
  for (size_t k = 0; k < task.inputs + task.outputs; ++k) {
    only_bools &= task.dtypes[k] == DType::boolean;
  }
  only_bools ? IntegerInterpreter<uint8_t>(task, scratch).run()
             : IntegerInterpreter<int64_t>(task, scratch).run();
}

}  // namespace
}  // namespace plait
