// Kernels that treat each element by itself: the interpreter of expressions, and the optimizers.
#pragma once

#include "backend/cuda/kernels/elements.h"

namespace plait::cuda {

template <class T>
void interpret(const MapWork& given) {
  map_elements(given, [&](const Element& element) {
    T registers[MapStep::most_registers];
    registers[0] = 0;  // A step's unused operands name this one.
    for (u32 at = 0; at < given.step_count; ++at) {
      const MapStep step = given.steps[at];
      const auto x = [&](u32 operand) { return registers[step.operands[operand]]; };
      registers[step.result] =
          step.opcode == Opcode::input      ? element.load<T>(step.input, given.stored[step.input])
          : step.opcode == Opcode::constant ? T(step.constant)
          : step.opcode == Opcode::random   ? T(element.random(step.input))
                                            : element.compute(step.opcode, x(0), x(1), x(2));
    }
    for (u32 output = 0; output < given.outputs; ++output) {
      const u32 number = given.inputs + output;
      element.store(number, given.stored[number], registers[given.output_registers[output]]);
    }
  });
}

PLAIT_KERNEL(map_floats, MapWork) { interpret<float>(given); }
PLAIT_KERNEL(map_integers, MapWork) { interpret<i64>(given); }

struct FloatMath {
  using Number = float;
  static float square_root(float x) { return sqrtf(x); }
  static float larger(float a, float b) { return fmaxf(a, b); }
  static float multiply_add(float a, float b, float c) { return a * b + c; }
};

PLAIT_KERNEL(update, Updates) {
  u32 item = 0, first_block = 0;
  while (block_number() >= given.end_block[item]) first_block = given.end_block[item++];
  const UpdateWork work = given.items[item];
  each_element(block_number() - first_block, work.count, [&](u32 element) {
    const i64* rows = static_cast<const i64*>(work.rows);
    const u64 at = rows ? rows[element / work.width] * work.width + element % work.width : element;
    const float gradient = work.gradient ? work.gradient[element] : 0;
    float state[most_states];
    for (u32 i = 0; i < most_states; ++i) state[i] = work.state[i] ? work.state[i][at] : 0;
    work.updated[at] =
        updated_weight<FloatMath>(work.rule, work.settings, work.weights[at], gradient, state);
    for (u32 i = 0; i < most_states; ++i) {
      if (work.state[i]) work.state[i][at] = state[i];
    }
  });
}

}  // namespace plait::cuda
