#include "ops/mapped.h"

#include "graph/batch.h"

namespace plait {
namespace {

// Rounding builds up when floats are added to one place one after another. The gradient of an
// operand that is repeated more often than this is written out whole, and then summed accurately.
constexpr size_t most_sums_in_place = 128;

// How many elements of a row are summed accurately, for an array that is repeated along the rows.
size_t summed_at_once(const Tiling& tiling, size_t array) {
  constexpr int64_t longest_run = 128;
  return tiling.columns.strides[array] == 0 ? std::min(tiling.columns.length, longest_run) : 1;
}

// Whether each element of an operand's gradient is written once, before any other operand adds to
// it. Outputs are stored in order, so in `x * x` the second may add to what the first has written.
[[gnu::always_inline]] inline bool is_written_first(const Member& member, size_t slot) {
  const Signature& signature = member.signature;
  const size_t size = signature.size(slot);
  const Operand own = member.operand(slot);
  bool first = size >= signature.result->size && signature.result->size > 0;
  for (size_t later = slot + 1; later < signature.arity; ++later) {
    const Operand other = member.operand(later);
    if (other.node != own.node || other.offset - own.offset >= size) continue;
    first &= size == signature.result->size && signature.size(later) == size;
  }
  return first;
}

}  // namespace

// Builds one Map command, a member at a time.
class Mapped::Lowering {
 public:
  Lowering(const Mapped& primitive, const Batch& batch, const ScalarExpression& expression)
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
    // Most members are one block.
    command.blocks.resize(batch.size());
    command.arguments.resize(batch.size() * command.dtypes.size());
    block_ = command.blocks.data(), argument_ = command.arguments.data();
    members_left_ = batch.size();
  }

  // The next argument of a member, which is some array of its tiling.
  [[gnu::always_inline]] void add_argument(const Tiling& tiling, const void* data, size_t array,
                                           bool add = false) {
    arrays_[count_++] = uint32_t(array);
    // Only float32 operands start anywhere but at their first element.
    std::byte* start = static_cast<std::byte*>(const_cast<void*>(data));
    *argument_++ = {start ? start + tiling.starts[array] * sizeof(float) : nullptr,
                    uint32_t(tiling.rows.strides[array]),
                    tiling.columns.strides[array] != tiling.columns.strides[0], add};
  }

  [[gnu::always_inline]] void add_inputs(const Member& member, const Tiling& tiling) {
    const size_t size = member.signature.result->size;
    const size_t* slots = primitive_.slots_.data();
    for (size_t input : command.expression->inputs) {
      if (input < inputs_) {
        add_argument(tiling, member.input<std::byte>(slots[input]), 1 + input);
      } else if (input < inputs_ + results_) {
        add_argument(tiling, member.output() + (input - inputs_) * size, 0);
      } else {
        add_argument(tiling, member.gradient() + (input - inputs_ - results_) * size, 0);
      }
    }
  }

  [[gnu::always_inline]] void finish_member(const Tiling& tiling) {
    *block_++ = {uint32_t(tiling.rows.length), uint32_t(tiling.columns.length), 0,
                 uint32_t(tiling.rows.strides[0])};
    --members_left_;
    if (!tiling.is_one_block()) add_other_blocks(tiling);
    count_ = 0;
  }

  Map& command;

 private:
  // They are like the member's first block, which has just been added, but start elsewhere.
  [[gnu::noinline]] void add_other_blocks(const Tiling& tiling) {
    const size_t first = block_ - 1 - command.blocks.data();
    const std::vector<Tiling::Offsets> starts = tiling.all_starts();
    command.blocks.resize(first + starts.size() + members_left_);
    command.arguments.resize(command.blocks.size() * count_);
    block_ = command.blocks.data() + first + 1,
    argument_ = command.arguments.data() + (first + 1) * count_;
    for (const Tiling::Offsets& start : std::span(starts).subspan(1)) {
      *block_ = command.blocks[first];
      block_++->position = uint32_t(start[0]);
      for (size_t k = 0; k < count_; ++k, ++argument_) {
        *argument_ = command.arguments[first * count_ + k];
        const int64_t moved = start[arrays_[k]] - tiling.starts[arrays_[k]];
        if (argument_->data) argument_->data += moved * item_size(command.dtypes[k]);
      }
    }
  }

  const Mapped& primitive_;
  const size_t inputs_, results_ = primitive_.formula.results.size();
  Map::Block* block_;
  Map::Argument* argument_;
  size_t members_left_;
  uint32_t arrays_[3 * Tiling::most_arrays];  // Of the member's arguments so far.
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
    const Tiling& tiling = member.signature.plan<Tiling>();
    lowering.add_inputs(member, tiling);
    for (size_t part = 0; part < formula.results.size(); ++part) {
      lowering.add_argument(tiling, member.output() + part * member.signature.result->size, 0);
    }
    lowering.finish_member(tiling);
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
    const auto destination = [&](size_t slot) __attribute__((always_inline)) {
      const Destination to = member.destination(slot);
      if (!to.overwrite || is_written_first(member, slot)) return to;
      batch.device().zero(to.data, signature.size(slot) * sizeof(float));
      return Destination{to.data};
    };
    lowering.add_inputs(member, tiling);
    Destination to;
    for (size_t output = 0; output < targets.size(); ++output) {
      const size_t array = 1 + targets[output], slot = slots_[targets[output]];
      if (output == 0 || slot != slots_[targets[output - 1]]) to = destination(slot);
      if (to.data) lowering.command.wanted |= 1u << output;
      if (to.data && size > most_sums_in_place * signature.size(slot) &&
          size > most_sums_in_place * signature.size(slot) * summed_at_once(tiling, array)) {
        float* whole = batch.temporary(size);
        lowering.add_argument(tiling, whole, 0);
        tiling.add_copy(sums, whole, 0, to.data, array, true);
      } else {
        lowering.add_argument(tiling, to.data, array, !to.overwrite);
      }
    }
    lowering.finish_member(tiling);
  }
  batch.device().submit(lowering.command);
  if (!sums.blocks.empty()) batch.device().submit(sums);
}

}  // namespace plait
