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
          step.opcode == Opcode::input
              ? element.load<T>(step.input, element.arguments[step.input].stored)
          : step.opcode == Opcode::constant ? T(step.constant)
          : step.opcode == Opcode::random   ? T(element.random(step.input))
                                            : element.compute(step.opcode, x(0), x(1), x(2));
    }
    for (u32 output = 0; output < given.outputs; ++output) {
      const u32 number = given.inputs + output;
      element.store(number, element.arguments[number].stored,
                    registers[given.output_registers[output]]);
    }
  });
}

PLAIT_KERNEL(map_floats, MapWork) { interpret<float>(given); }
PLAIT_KERNEL(map_integers, MapWork) { interpret<i64>(given); }

// Changes the state at one element, and gives what to subtract from its weight.
inline float update_step(const UpdateWork& c, float g, u64 at) {
  const auto root = [&](float x) { return sqrtf(x + c.eps_inside) + c.eps_outside; };
  const auto average = [&](UpdateWork::Average shares, float* state, float x) {
    return state[at] = shares.old_share * state[at] + shares.new_share * x;
  };
  switch (c.rule) {
    case UpdateWork::sgd:
      break;
    case UpdateWork::momentum:
      return c.rate * average({c.first.old_share, c.gain}, c.state[0], g);
    case UpdateWork::adagrad:
      return c.rate * g / root(c.state[0][at] += g * g);
    case UpdateWork::rmsprop:
      return c.rate * g / root(average(c.second, c.state[0], g * g));
    case UpdateWork::adam:
    case UpdateWork::amsgrad: {
      float square = average(c.second, c.state[1], g * g);
      if (c.rule == UpdateWork::amsgrad) square = c.state[2][at] = fmaxf(c.state[2][at], square);
      return c.rate * average(c.first, c.state[0], g) / root(square);
    }
    case UpdateWork::adadelta: {
      const float step = g * root(c.state[1][at]) / root(average(c.second, c.state[0], g * g));
      average(c.second, c.state[1], step * step);
      return c.rate * step;
    }
  }
  return c.rate * g;
}

PLAIT_KERNEL(update, Updates) {
  u32 item = 0, first_block = 0;
  while (block_number() >= given.end_block[item]) first_block = given.end_block[item++];
  const UpdateWork work = given.items[item];
  each_element((block_number() - first_block) * block_span, work.count, [&](u32 element) {
    const i64* rows = static_cast<const i64*>(work.rows);
    const u64 at = rows ? rows[element / work.width] * work.width + element % work.width : element;
    const float weight = work.weights[at];
    const float gradient =
        (work.gradient ? work.gradient[element] * work.scale : 0) + work.l2 * weight;
    work.updated[at] = work.keep * weight - update_step(work, gradient, at);
  });
}

}  // namespace plait::cuda
