#include "backend/cpu/device.h"

#include "base/process.h"
#include "base/workers.h"

namespace plait {

Device& host() { return immortal<CpuDevice>(); }

float* scratch() {
  struct alignas(Pool::alignment) Scratch {
    float floats[scratch_floats];
  };
  thread_local const auto mine = std::make_unique_for_overwrite<Scratch>();
  return mine->floats;
}

void CpuDevice::submit(const Update& command) {
  constexpr size_t work_per_element = Update::work_per_element;
  constexpr size_t line = Pool::alignment / sizeof(float);
  const Update::Run& whole = command.run;
  const auto kernel = kernels().update[command.rule];
  const auto apply = [&](size_t at, size_t gradient_at, size_t count) {
    const float* gradient = whole.gradient ? whole.gradient + gradient_at : nullptr;
    Update::Run run{whole.weights + at, whole.updated + at, gradient, {}, count};
    for (size_t i = 0; i < update_rules[command.rule].states; ++i)
      run.state[i] = whole.state[i] + at;
    kernel(command.coefficients, run);
  };
  const size_t size = whole.count;
  if (command.by_rows) {
    const std::span rows = command.rows;
    share_range(rows.size(), rows.size() * size * work_per_element, [&](size_t begin, size_t end) {
      for (size_t i = begin; i < end; ++i) apply(size_t(rows[i]) * size, i * size, size);
    });
  } else {
    share_range((size + line - 1) / line, size * work_per_element, [&](size_t begin, size_t end) {
      apply(begin * line, begin * line, std::min(size, end * line) - begin * line);
    });
  }
}

}  // namespace plait
