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

// Builds one Map command, a run of members at a time.
class Mapped::Lowering {
 public:
  Lowering(const Mapped& primitive, const Batch& batch, const ScalarExpression& expression)
      : command(new_command<Map>()), primitive_(primitive) {
    const Signature& signature = batch[0].signature;
    const DType result = signature.result->dtype;
    bool has_floats = result == DType::float32;
    for (const Type* operand : signature.operands) has_floats |= operand->dtype == DType::float32;
    command.expression = &expression;
    command.domain = has_floats ? DType::float32 : DType::int64;
    command.wanted = 0;
    DType* dtype = command.dtypes.extend(expression.inputs.size() + expression.outputs.size());
    for (size_t input : expression.inputs) {
      const bool is_operand = input < primitive.formula.inputs;
      *dtype++ = is_operand ? signature.operands[primitive.slots_[input]]->dtype : result;
    }
    std::fill_n(dtype, expression.outputs.size(), result);
  }

  // Adds a block for each member, and fills in its inputs. Gives the first one's arguments.
  Map::Argument* add_run(const Members& run, const Signature& signature) {
    const Tiling& tiling = signature.plan<Tiling>();
    const size_t width = command.arguments_per_block();
    first_block_ = command.blocks.size();
    std::fill_n(command.blocks.extend(run.size()), run.size(),
                Map::Block{uint32_t(tiling.rows.length), uint32_t(tiling.columns.length), 0,
                           uint32_t(tiling.rows.strides[0])});
    Map::Argument* const arguments = command.arguments.extend(run.size() * width);
    const size_t inputs = primitive_.formula.inputs, results = primitive_.formula.results.size();
    const size_t size = signature.result->size;
    size_t column = 0;
    for (const size_t input : command.expression->inputs) {
      const size_t item = item_size(command.dtypes[column]);
      const auto fill = [&](size_t array, auto address_of) __attribute__((always_inline)) {
        fill_column(run, tiling, arguments, column++, array, address_of);
      };
      if (input < inputs) {
        fill(1 + input, [slot = primitive_.slots_[input], item](const Member& member) {
          return member.input<std::byte>(slot, item);
        });
      } else if (input < inputs + results) {
        fill(0,
             [at = (input - inputs) * size](const Member& member) { return member.output() + at; });
      } else {
        fill(0, [at = (input - inputs - results) * size](const Member& member) {
          return const_cast<float*>(member.gradient()) + at;
        });
      }
    }
    return arguments;
  }

  // Sets one argument of each member, which is some array of the tiling.
  [[gnu::always_inline]] void fill_column(const Members& run, const Tiling& tiling,
                                          Map::Argument* arguments, size_t column, size_t array,
                                          auto address_of) {
    arrays[column] = uint32_t(array);
    const Map::Argument like = argument_for(tiling, array);
    const size_t width = command.arguments_per_block(), start = start_of(tiling, array);
    Map::Argument* argument = arguments + column;
    for (const Member member : run) {
      *argument = like;
      argument->data = reinterpret_cast<std::byte*>(address_of(member)) + start;
      argument += width;
    }
  }

  // Each member of a run has got one block. The others are like it, but start elsewhere.
  void finish_run(const Tiling& tiling) {
    if (!tiling.is_one_block()) add_other_blocks(tiling);
  }

  static Map::Argument argument_for(const Tiling& tiling, size_t array) {
    return {nullptr, uint32_t(tiling.rows.strides[array]),
            tiling.columns.strides[array] != tiling.columns.strides[0], false};
  }
  // Only float32 operands start anywhere but at their first element.
  static size_t start_of(const Tiling& tiling, size_t array) {
    return tiling.starts[array] * sizeof(float);
  }

  Map& command;
  uint32_t arrays[3 * Tiling::most_arrays];  // Of the run's arguments.

 private:
  [[gnu::noinline]] void add_other_blocks(const Tiling& tiling) {
    const std::vector<Tiling::Offsets> starts = tiling.all_starts();
    const size_t width = command.arguments_per_block();
    const size_t members = command.blocks.size() - first_block_;
    const Map::Block like = command.blocks.back();
    command.blocks.extend(members * (starts.size() - 1));
    command.arguments.extend(members * (starts.size() - 1) * width);
    // From the end, since each member's blocks must stay together.
    for (size_t at = members * starts.size(); at-- > 0;) {
      const Tiling::Offsets& start = starts[at % starts.size()];
      (command.blocks[first_block_ + at] = like).position = uint32_t(start[0]);
      for (size_t k = 0; k < width; ++k) {
        Map::Argument argument = command.arguments[(first_block_ + at / starts.size()) * width + k];
        const int64_t moved = start[arrays[k]] - tiling.starts[arrays[k]];
        if (argument.data) argument.data += moved * item_size(command.dtypes[k]);
        command.arguments[(first_block_ + at) * width + k] = argument;
      }
    }
  }

  const Mapped& primitive_;
  size_t first_block_;  // Of the run.
};

Mapped::Mapped(std::string name, std::vector<std::string> attribute_names, Formula formula,
               std::vector<size_t> slots)
    : Primitive(std::move(name), std::move(attribute_names)),
      formula(std::move(formula)),
      slots_(std::move(slots)),
      forward_(this->formula.forward()),
      completion_(this->formula.results.size() > 1 ? this->formula.completion()
                                                   : ScalarExpression{}),
      backward_(this->formula.backward()) {}

void Mapped::plan(Signature& signature, Tiling tiling) const {
  for (const Type* operand : signature.operands) {
    signature.batch_key = signature.batch_key << 2 | uint64_t(operand->dtype);
  }
  signature.parts = formula.results.size();
  signature.differentiable = !backward_.targets.empty();
  signature.set_plan(std::move(tiling));
}

void Mapped::map_results(Batch& batch, const ScalarExpression& expression, auto start_of) const {
  Lowering lowering(*this, batch, expression);
  batch.for_each_run([&](const Members& run, const Signature& signature) {
    const Tiling& tiling = signature.plan<Tiling>();
    Map::Argument* arguments = lowering.add_run(run, signature);
    for (size_t part = 0; part < formula.results.size(); ++part) {
      lowering.fill_column(run, tiling, arguments, expression.inputs.size() + part, 0,
                           [&, at = part * signature.result->size](const Member& member) {
                             return start_of(member) + at;
                           });
    }
    lowering.finish_run(tiling);
  });
  lowering.command.wanted = UINT32_MAX;
  batch.device().submit(lowering.command);
}

[[gnu::flatten]] void Mapped::forward(Batch& batch) const {
  map_results(batch, forward_, [](const Member& member) { return member.output(); });
}

void Mapped::complete_gradients(Batch& batch) const {
  map_results(batch, completion_,
              [](const Member& member) { return const_cast<float*>(member.gradient()); });
}

[[gnu::flatten]] void Mapped::backward(Batch& batch) const {
  // What a run's members have in common for one of the gradients.
  struct Output {
    size_t slot, size, start;
    Map::Argument like;
    bool is_first_of_slot, may_collide, is_summed_apart;
  };
  Lowering lowering(*this, batch, backward_.expression);
  Copy* sums = nullptr;
  const size_t inputs = backward_.expression.inputs.size(), count = backward_.targets.size();
  batch.for_each_run([&](const Members& run, const Signature& signature) {
    const Tiling& tiling = signature.plan<Tiling>();
    const size_t size = signature.result->size;
    const bool broadcasts = std::ranges::any_of(
        signature.operands, [&](const Type* operand) { return operand->size != size; });
    Output outputs[Tiling::most_arrays];
    for (size_t at = 0; at < count; ++at) {
      const size_t array = 1 + backward_.targets[at], slot = slots_[array - 1];
      const size_t own = signature.size(slot), most = most_sums_in_place * own;
      const bool apart = size > most && size > most * summed_at_once(tiling, array);
      outputs[at] = {slot,
                     own,
                     Lowering::start_of(tiling, array),
                     Lowering::argument_for(tiling, array),
                     at == 0 || slot != outputs[at - 1].slot,
                     broadcasts || size == 0,
                     apart};
      lowering.arrays[inputs + at] = uint32_t(apart ? 0 : array);
    }
    Map::Argument* argument = lowering.add_run(run, signature);
    uint32_t wanted = 0;
    for (const Member member : run) {
      argument += inputs;
      Destination to;
      for (size_t at = 0; at < count; ++at, ++argument) {
        const Output& output = outputs[at];
        if (output.is_first_of_slot) {
          to = member.destination(output.slot, output.size);
          if (output.may_collide && to.overwrite && !is_written_first(member, output.slot)) {
            batch.device().zero(to.data, output.size * sizeof(float));
            to.overwrite = false;
          }
        }
        *argument = output.like;
        if (!to.data) continue;
        wanted |= 1u << at;
        argument->data = reinterpret_cast<std::byte*>(to.data) + output.start;
        argument->add = !to.overwrite;
        if (output.is_summed_apart) [[unlikely]] {
          float* whole = batch.temporary(size);
          *argument = Lowering::argument_for(tiling, 0);
          argument->data = reinterpret_cast<std::byte*>(whole) + Lowering::start_of(tiling, 0);
          if (!sums) sums = &new_command<Copy>();
          tiling.add_copy(*sums, whole, 0, to.data, 1 + backward_.targets[at], true);
        }
      }
    }
    lowering.command.wanted |= wanted;
    lowering.finish_run(tiling);
  });
  batch.device().submit(lowering.command);
  if (sums) batch.device().submit(*sums);
}

}  // namespace plait
