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

namespace {

// Threads split the matrix's longer side, since each reads all of the other factor.
void update_from_factors(const Update& command, const OuterProducts& factors) {
  constexpr size_t unit = 64;  // Whole panels and cache lines.
  const bool by_rows = factors.rows >= factors.columns;
  const size_t length = by_rows ? factors.rows : factors.columns;
  const size_t work = command.run.count * (Update::work_per_element + factors.count);
  share_range((length + unit - 1) / unit, work, [&](size_t begin, size_t end) {
    const size_t first = begin * unit, last = std::min(length, end * unit);
    const Window window =
        by_rows ? Window{first, last, 0, factors.columns} : Window{0, factors.rows, first, last};
    kernels().update[command.rule].apply_from_factors(command.coefficients, command.run, factors,
                                                      window, scratch());
  });
}

}  // namespace

void CpuDevice::submit(const Update& command) {
  if (command.factors) return update_from_factors(command, *command.factors);
  constexpr size_t work_per_element = Update::work_per_element;
  constexpr size_t line = Pool::alignment / sizeof(float);
  const Update::Run& whole = command.run;
  const auto kernel = kernels().update[command.rule].apply;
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
