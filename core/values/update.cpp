#include "values/update.h"

#include "base/error.h"
#include "base/float_mode.h"
#include "base/workers.h"

namespace plait {
namespace {

// What updating one element costs, in multiply-adds.
constexpr size_t work_per_element = 32;
constexpr size_t line_floats = Pool::alignment / sizeof(float);

const UpdateKernel& find_rule(std::string_view name) {
  for (const UpdateKernel* rule = kernels().updates; rule->name; ++rule) {
    if (name == rule->name) return *rule;
  }
  fail(Fault::value, "expected the name of an update rule, got '", name, "'");
}

void check(const UpdateKernel& rule, const Update& update) {
  const Type& type = update.weights->type;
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

void run(const UpdateKernel& rule, const Update& update, const Array& before, Array& after) {
  const auto apply = [&](size_t at, size_t gradient_at, size_t count) {
    const float* gradient = update.gradient ? update.gradient->data() + gradient_at : nullptr;
    UpdateRun run{before.data() + at, after.data() + at, gradient, {}, count};
    for (size_t i = 0; i < rule.states; ++i) run.state[i] = update.state[i]->data() + at;
    rule.apply(update.coefficients, run);
  };
  if (update.rows) {
    const size_t count = update.rows->type.size;
    for (size_t i = 0; i < count; ++i) {
      const size_t width = update.gradient->type.size / count;
      apply(size_t(update.rows->data<int64_t>()[i]) * width, i * width, width);
    }
    return;
  }
  const size_t size = before.type.size, lines = (size + line_floats - 1) / line_floats;
  share_range(lines, size * work_per_element, [&](size_t begin, size_t end) {
    const size_t at = begin * line_floats;
    apply(at, at, std::min(size, end * line_floats) - at);
  });
}

}  // namespace

void apply_updates(std::string_view name, const std::vector<Update>& updates, bool hogwild) {
  const UpdateKernel& rule = find_rule(name);
  std::vector<Step::Target> targets;
  for (const Update& update : updates) {
    check(rule, update);
    const auto extent = update.rows ? Step::Extent::rows : Step::Extent::whole;
    targets.push_back({update.weights.get(), extent, nullptr});
  }
  FlushDenormals flush;
  Step(std::move(targets), hogwild).commit([&](size_t index, const Array& before, Array& after) {
    run(rule, updates[index], before, after);
  });
}

void assign_weights(const std::vector<std::shared_ptr<Weights>>& weights,
                    const std::vector<std::shared_ptr<Array>>& values) {
  std::vector<Step::Target> targets;
  for (size_t i = 0; i < weights.size(); ++i) {
    const Type &wanted = weights[i]->type, &given = values.at(i)->type;
    if (given != wanted) {
      fail(Fault::value, "expected float32 of shape ", wanted.shape, ", got ",
           dtype_name(given.dtype), " of shape ", given.shape);
    }
    targets.push_back({weights[i].get(), Step::Extent::replaced, values[i]});
  }
  Step(std::move(targets)).commit([](size_t, const Array&, Array&) {});
}

}  // namespace plait
