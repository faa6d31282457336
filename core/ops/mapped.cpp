#include "ops/mapped.h"

#include "graph/batch.h"

namespace plait {
namespace {

// Rounding builds up when floats are added to one place one after another. The gradient of an
// operand that is repeated more often than this is written out whole, and then summed accurately.
constexpr size_t most_sums_in_place = 128;

}  // namespace

// Builds one Map command, a member at a time.
class Mapped::Lowering {
 public:
  Lowering(const Mapped& primitive, const Batch& batch, const Expression& expression)
      : command(new_command<Map>()), primitive_(primitive), inputs_(primitive.formula.inputs) {
    const Signature& signature = batch[0].signature;
    const DType result = signature.result->dtype;
    bool has_floats = result == DType::float32;
    for (const Type* operand : signature.operands) has_floats |= operand->dtype == DType::float32;
    command.expression = &expression;
    command.domain = has_floats ? DType::float32 : DType::int64;
    command.wanted = 0;
    for (size_t input : expression.inputs) {
      command.dtypes.push_back(input < inputs_ ? signature.operands[primitive.slots_[input]]->dtype
                                               : result);
    }
    command.dtypes.resize(expression.inputs.size() + expression.outputs.size(), result);
    command.blocks.reserve(batch.size());
    command.arguments.reserve(batch.size() * command.dtypes.size());
  }

  // The next argument of the member: some array of its tiling.
  [[gnu::always_inline]] void add_argument(const void* data, size_t array, bool add = false) {
    arguments_[count_++] = {static_cast<std::byte*>(const_cast<void*>(data)), uint32_t(array), add};
  }

  [[gnu::always_inline]] void add_inputs(const Member& member) {
    const size_t results = primitive_.formula.results.size(), size = member.signature.result->size;
    for (size_t input : command.expression->inputs) {
      if (input < inputs_) {
        add_argument(member.input<std::byte>(primitive_.slots_[input]), 1 + input);
      } else if (input < inputs_ + results) {
        add_argument(member.output() + (input - inputs_) * size, 0);
      } else {
        add_argument(member.gradient() + (input - inputs_ - results) * size, 0);
      }
    }
  }

  [[gnu::always_inline]] void finish_member(const Tiling& tiling) {
    tiling.for_each_block([&](const Tiling::Offsets& starts) __attribute__((always_inline)) {
      command.blocks.push_back({uint32_t(tiling.rows.length), uint32_t(tiling.columns.length),
                                uint32_t(starts[0]), uint32_t(tiling.rows.strides[0])});
      for (size_t k = 0; k < count_; ++k) {
        const auto [data, array, add] = arguments_[k];
        command.arguments.push_back(
            {data ? data + starts[array] * item_size(command.dtypes[k]) : nullptr,
             uint32_t(tiling.rows.strides[array]),
             tiling.columns.strides[array] != tiling.columns.strides[0], add});
      }
    });
    count_ = 0;
  }

  Map& command;

 private:
  struct Argument {
    std::byte* data;
    uint32_t array;
    bool add;
  };

  const Mapped& primitive_;
  const size_t inputs_;
  Argument arguments_[3 * Tiling::most_arrays];
  size_t count_ = 0;
};

Mapped::Mapped(std::string name, std::vector<std::string> attribute_names, Formula formula,
               std::vector<size_t> slots)
    : Primitive(std::move(name), std::move(attribute_names)),
      formula(std::move(formula)),
      slots_(std::move(slots)),
      forward_(this->formula.forward()),
      backward_(this->formula.backward()) {}

void Mapped::plan(Signature& signature, Tiling tiling) const {
  for (const Type* operand : signature.operands) {
    signature.batch_key = signature.batch_key << 2 | uint64_t(operand->dtype);
  }
  signature.parts = formula.results.size();
  signature.differentiable = !backward_.targets.empty();
  signature.set_plan(std::move(tiling));
}

void Mapped::forward(Batch& batch) const {
  Lowering lowering(*this, batch, forward_);
  for (const Member member : batch) {
    lowering.add_inputs(member);
    for (size_t part = 0; part < formula.results.size(); ++part) {
      lowering.add_argument(member.output<std::byte>() + part * member.signature.result->bytes(),
                            0);
    }
    lowering.finish_member(member.signature.plan<Tiling>());
  }
  lowering.command.wanted = UINT32_MAX;
  batch.device().submit(lowering.command);
}

void Mapped::backward(Batch& batch) const {
  Lowering lowering(*this, batch, backward_.expression);
  Copy& sums = new_command<Copy>();
  const std::vector<size_t>& targets = backward_.targets;
  for (const Member member : batch) {
    const Signature& signature = member.signature;
    const Tiling& tiling = signature.plan<Tiling>();
    const size_t size = signature.result->size;
    // An operand's gradient can overwrite only if each element is written once, and by it alone.
    const auto destination = [&](size_t slot) {
      bool once = signature.size(slot) >= size && size > 0;
      for (size_t later = slot + 1; later < signature.operands.size(); ++later) {
        once &= member.operand(later).node != member.operand(slot).node;
      }
      return once ? member.destination(slot) : Destination{member.accumulator(slot)};
    };
    lowering.add_inputs(member);
    Destination to;
    for (size_t output = 0; output < targets.size(); ++output) {
      const size_t array = 1 + targets[output], slot = slots_[targets[output]];
      if (output == 0 || slot != slots_[targets[output - 1]]) to = destination(slot);
      if (to.data) lowering.command.wanted |= 1u << output;
      if (to.data && size > most_sums_in_place * signature.size(slot)) {
        float* whole = batch.temporary(size);
        lowering.add_argument(whole, 0);
        tiling.add_copy(sums, whole, 0, to.data, array, true);
      } else {
        lowering.add_argument(to.data, array, !to.overwrite);
      }
    }
    lowering.finish_member(tiling);
  }
  batch.device().submit(lowering.command);
  if (!sums.blocks.empty()) batch.device().submit(sums);
}

}  // namespace plait
