#include "values/update.h"

#include "backend/narrow_matrix.h"
#include "base/error.h"
#include "base/float_mode.h"
#include "base/workers.h"
#include "values/factors.h"

namespace plait {
namespace {

void refuse_narrow(const Type& type) {
  if (type.storage == Storage::plain) return;
  fail(Fault::type, "expected float32 weights, got ", format_of(type.storage).name,
       " ones; change the model that they were made from, and quantize it again");
}

void check(const UpdateRule& rule, const ParameterUpdate& update) {
  const Type& type = update.weights->type;
  refuse_narrow(type);
  const auto fits = [&](const auto& array) {
    return array && array->type.dtype == DType::float32 && array->type.size == type.size;
  };
  if (update.state.size() != rule.states || !std::ranges::all_of(update.state, fits)) {
    fail(Fault::value, "expected ", rule.states, " state arrays of shape ", type.shape);
  }
  if (!update.rows) {
    if (!update.gradient || fits(update.gradient)) return;
    fail(Fault::value, "expected a gradient of shape ", type.shape, ", got ",
         update.gradient->type.shape);
  }
  const size_t count = update.rows->type.size;
  if (update.rows->type.dtype != DType::int64 || !update.gradient ||
      update.gradient->type.dtype != DType::float32) {
    fail(Fault::type, "expected int64 rows with a float32 gradient");
  }
  const size_t width = count == 0 ? 0 : update.gradient->type.size / count;
  for (int64_t row : std::span(update.rows->data<int64_t>(), width == 0 ? 0 : count)) {
    if (row < 0 || size_t(row) >= type.size / width) {
      fail(Fault::index, "expected a row below ", type.size / width, ", got ", row);
    }
  }
}

void run(size_t rule, const ParameterUpdate& update, const std::byte* rows, const Array& before,
         Array& after) {
  const auto factors = update.gradient && !update.rows ? update.gradient->factors() : nullptr;
  if (&after == update.gradient.get()) after.set_factors(nullptr);
  const float* gradient = update.gradient && !factors ? update.gradient->data() : nullptr;
  Update command{
      rule, update.coefficients, {before.data(), after.data(), gradient, {}, before.type.size}};
  for (size_t i = 0; i < update.state.size(); ++i) command.run.state[i] = update.state[i]->data();
  if (factors) command.factors = factors->view();
  if (update.rows) {
    command.by_rows = true;
    command.rows = {reinterpret_cast<const int64_t*>(rows), update.rows->type.size};
    command.run.count = command.rows.empty() ? 0 : update.gradient->type.size / command.rows.size();
  }
  if (const double scale = before.scale; scale != 1) {
    command.coefficients.l2 *= float(scale);
    if (update.rows) {
      command.coefficients.rate /= float(scale);
    } else {
      command.coefficients.keep *= float(scale);
      after.scale = 1;
    }
  }
  after.device.submit(command);
}

}  // namespace

void apply_updates(size_t rule, std::vector<ParameterUpdate>& updates, bool hogwild) {
  std::vector<Step::Target> targets;
  targets.reserve(updates.size());
  size_t elements = 0;
  for (ParameterUpdate& update : updates) {
    update.rows = on_device(std::move(update.rows), host());
    check(update_rules[rule], update);
    const auto extent = update.rows ? Step::Extent::rows : Step::Extent::whole;
    const bool spare = update.gradient_is_spare && update.gradient->type == update.weights->type;
    targets.push_back({update.weights.get(), extent, nullptr, spare ? update.gradient : nullptr});
    if (update.rows && update.rows->type.size > 0) {
      targets.back().rows = {update.rows->data<int64_t>(), update.rows->type.size};
      targets.back().width = update.gradient->type.size / update.rows->type.size;
    }
    elements += (update.rows ? update.gradient->type : update.weights->type).size;
  }
  const CoreClaim claim(elements * Update::work_per_element);
  const FlushDenormals flush;
  const Evaluation evaluation;
  Step step(std::move(targets), hogwild);
  SmallVector<const std::byte*> rows(updates.size());
  // All that can fail comes before the first weight changes.
  for (size_t index = 0; index < updates.size(); ++index) {
    ParameterUpdate& update = updates[index];
    update.gradient = on_device(std::move(update.gradient), step.device(index));
    if (update.rows)
      rows[index] = step.device(index).stage(update.rows->data(), update.rows->type.bytes());
    for (const auto& state : update.state) {
      if (&state->device == &step.device(index)) continue;
      fail(Fault::state, "a parameter was moved to another device during the step");
    }
  }
  step.commit([&](size_t index, const Array& before, Array& after) {
    run(rule, updates[index], rows[index], before, after);
  });
}

void move_weights(const std::vector<std::shared_ptr<Weights>>& weights, Device& device) {
  std::vector<Step::Target> targets;
  for (const auto& each : weights) {
    if (&each->device() == &device) continue;
    if (const WeightFormat& format = format_of(each->type.storage); format.is_integer) {
      fail(Fault::value, "expected float32 or bfloat16 weights, got ", format.name,
           " ones, which run only on the CPU; load or quantize with weights=\"bfloat16\"");
    }
    targets.push_back({each.get(), Step::Extent::replaced, on_device(each->current(), device)});
  }
  Step(std::move(targets)).commit([](size_t, const Array&, Array&) {});
}

void assign_weights(const std::vector<std::shared_ptr<Weights>>& weights,
                    const std::vector<std::shared_ptr<Array>>& values) {
  std::vector<Step::Target> targets;
  for (size_t i = 0; i < weights.size(); ++i) {
    const Type &wanted = weights[i]->type, &given = values.at(i)->type;
    if (given.storage != wanted.storage) refuse_narrow(wanted);
    if (given != wanted) {
      fail(Fault::value, "expected float32 of shape ", wanted.shape, ", got ",
           dtype_name(given.dtype), " of shape ", given.shape);
    }
    targets.push_back(
        {weights[i].get(), Step::Extent::replaced, on_device(values[i], weights[i]->device())});
  }
  Step(std::move(targets)).commit([](size_t, const Array&, Array&) {});
}

void scale_weights(const std::vector<Weights*>& all, double factor) {
  std::vector<Step::Target> targets;
  for (Weights* weights : all) {
    const bool lazily = weights->can_scale_lazily(factor);
    targets.push_back({weights, lazily ? Step::Extent::rows : Step::Extent::whole, nullptr});
  }
  FlushDenormals flush;
  Step(targets).commit([&](size_t index, const Array& before, Array& after) {
    const double scale = before.scale * factor;
    const bool lazily = targets[index].extent == Step::Extent::rows;
    if (!lazily) multiply(after.device, before.data(), after.data(), after.type.size, scale);
    after.scale = lazily ? scale : 1;
  });
}

void assign_row(Weights& table, int64_t row, const Array& values) {
  const size_t width = values.type.size;
  if (width == 0 || values.type.dtype != DType::float32) fail(Fault::type, "expected a row");
  check_indices({&row, 1}, table.type.size / width, false);
  Step step({{.weights = &table, .extent = Step::Extent::rows, .rows = {&row, 1}, .width = width}});
  step.commit([&](size_t, const Array&, Array& after) {
    float* stored = after.data() + row * width;
    after.device.upload(stored, values.data(), values.type.bytes());
    if (after.scale != 1) multiply(after.device, stored, stored, width, 1 / after.scale);
  });
}

}  // namespace plait
