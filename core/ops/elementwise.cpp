#include "ops/elementwise.h"

#include <map>
#include <numeric>

#include "base/error.h"
#include "base/process.h"
#include "graph/batch.h"
#include "ops/registry.h"

namespace plait {
namespace {

using Typing = Function::Typing;

std::vector<size_t> one_slot_each(size_t inputs) {
  std::vector<size_t> slots(inputs);
  std::iota(slots.begin(), slots.end(), 0);
  return slots;
}

std::string fused_name(const Formula& formula) {
  std::vector<std::string_view> seen;
  std::string name = "fused";
  for (const Formula::Call& call : formula.calls) {
    if (std::ranges::count(seen, call.function->name) > 0) continue;
    name += (seen.empty() ? " " : ", ") + std::string(call.function->name);
    seen.push_back(call.function->name);
  }
  return name;
}

// Building a formula's expressions takes longer than running a small graph, so they are kept.
struct FusedCache {
  static constexpr size_t most_entries = 2048;
  using Pointer = std::shared_ptr<const Primitive>;

  std::mutex mutex;
  std::map<std::tuple<Pointer, size_t, Pointer>, Pointer> entries;
};

// To its own dtype, a cast is a copy. That is also how narrow weights become floats.
class Cast final : public Mapped {
 public:
  Cast() : Mapped("cast", {"dtype"}, Formula::of(function_named("identity")), {0}) {}

  DType operand_dtype(size_t, DType given, DType) const override { return given; }
  bool reads_narrow(size_t, std::span<const int64_t> attributes,
                    std::span<const Type* const>) const override {
    return attributes[0] == int64_t(DType::float32);
  }

  Type infer(Signature& signature) const override {
    signature.expect_operands(1, 1);
    const int64_t dtype = signature.attributes[0];
    if (dtype < 0 || dtype > int64_t(DType::float32)) fail(Fault::value, "no dtype ", dtype);
    const Strides dense[] = {{1}, {1}};
    plan(signature, Tiling({int64_t(signature.size(0))}, dense));
    if (signature.operands[0]->storage != Storage::plain) signature.batch_key = UINT64_MAX;
    return {signature.shape(0), DType(dtype)};
  }

  void forward(Batch& batch) const override {
    if (batch[0].signature.operands[0]->storage == Storage::plain) return Mapped::forward(batch);
    Gather& command = new_command<Gather>();
    for (const Member member : batch) {
      command.items.push_back(decoding(*member.signature.operands[0], member.input<std::byte>(0),
                                       member.output<std::byte>()));
    }
    batch.device().submit(command);
  }
};

constexpr Function draw{"uniform", 1, Typing::keyed,
                        [](Function::Scalars key) { return random_uniform(key[0]); }, nullptr};

// Takes a key, so that draws batch and never depend on the order of the work.
class Uniform final : public Mapped {
 public:
  Uniform() : Mapped("uniform", {"*shape"}, Formula::of(draw), {0}) {}

  DType operand_dtype(size_t, DType, DType) const override { return DType::int64; }

  Type infer(Signature& signature) const override {
    signature.expect_operands(1, 1);
    if (signature.size(0) != 1) fail(Fault::value, "expected one key, got ", signature.shape(0));
    const Type result = Shape(signature.attributes);
    const Strides strides[] = {{1}, {0}};
    plan(signature, Tiling({int64_t(result.size)}, strides));
    return result;
  }
};

}  // namespace

Elementwise::Elementwise(std::string name, const Formula& formula)
    : Mapped(name.empty() ? fused_name(formula) : name, {"batch_first"}, formula,
             one_slot_each(formula.inputs)) {}

Elementwise::Elementwise(const Function& function)
    : Elementwise(function.name, Formula::of(function)) {}

Elementwise::Elementwise(const Elementwise& outer, size_t slot, const Elementwise& inner)
    : Elementwise("", outer.formula.with_input_replaced(slot, inner.formula)) {}

std::shared_ptr<const Primitive> Elementwise::fused(const std::shared_ptr<const Primitive>& outer,
                                                    size_t slot,
                                                    const std::shared_ptr<const Primitive>& inner) {
  const auto &a = static_cast<const Elementwise&>(*outer),
             &b = static_cast<const Elementwise&>(*inner);
  if (a.formula.inputs + b.formula.inputs - 1 > most_operands ||
      a.formula.calls.size() + b.formula.calls.size() > most_calls) {
    return nullptr;
  }
  FusedCache& cache = immortal<FusedCache>();
  std::lock_guard lock(cache.mutex);
  if (cache.entries.size() == FusedCache::most_entries) cache.entries.clear();
  std::shared_ptr<const Primitive>& entry = cache.entries[{outer, slot, inner}];
  if (!entry) entry = std::make_shared<Elementwise>(a, slot, b);
  return entry;
}

DType Elementwise::operand_dtype(size_t slot, DType given, DType common) const {
  if (is_fused()) return given;
  switch (typing()) {
    case Typing::real:
      return DType::float32;
    case Typing::arithmetic:
      return std::max(common, DType::int64);
    case Typing::keyed:
      return slot + 1 == formula.inputs ? DType::int64 : DType::float32;
    case Typing::logical:
      if (common == DType::boolean) return common;
      fail(Fault::type, "expected bool tensors, got ", dtype_name(common));
    case Typing::selection:
      if (slot > 0 || given == DType::boolean) return slot > 0 ? common : given;
      fail(Fault::type, "expected a bool condition, got ", dtype_name(given));
    default:
      return common;
  }
}

Type Elementwise::infer(Signature& signature) const {
  const size_t count = formula.inputs;
  signature.expect_operands(count, count);
  const bool padding = signature.attributes[batch_first];
  Shape shape = signature.shape(0);
  DType common = DType::boolean;
  for (const Type* operand : signature.operands) {
    if (operand->shape != shape) shape = broadcast(shape, operand->shape, padding);
    common = std::max(common, operand->dtype);
  }
  if (typing() == Typing::keyed && !is_fused() && signature.size(count - 1) != 1) {
    fail(Fault::value, "expected one key, got ", signature.shape(count - 1));
  }
  std::array<Strides, Tiling::most_arrays> strides;
  strides[0] = broadcast_strides(shape, shape);
  for (size_t slot = 0; slot < count; ++slot) {
    strides[1 + slot] = broadcast_strides(signature.shape(slot), shape, padding);
  }
  plan(signature, Tiling(shape, {strides.data(), 1 + count}));
  signature.is_identity = typing() == Typing::any && !is_fused();
  signature.fusable = common == DType::float32 && !signature.is_identity;
  const bool gives_bool = typing() == Typing::comparison || typing() == Typing::logical;
  return {shape, gives_bool ? DType::boolean : common};
}

Primitives elementwise_primitives() {
  Primitives all{std::make_shared<Cast>(), std::make_shared<Uniform>()};
  for (const Function& function : all_functions()) {
    if (&function != &function_named("identity"))
      all.push_back(std::make_shared<Elementwise>(function));
  }
  return all;
}

}  // namespace plait
