// Attention as a sequence of ordinary commands.
//
// The products read and write a head's columns where they lie. The weights exist only for a few
// tiles at a time, so they stay in cache, and backward computes them again.
#include <array>
#include <limits>

#include "ops/attention/plan.h"

namespace plait::attention {
namespace {

// Queries, keys and values of one member, by slot. The queries have been scaled.
struct Operands {
  Member member;
  std::array<const float*, 3> inputs;
  std::array<float*, 3> gradients = {};
};

// Some queries of one head, and all the keys that any of them sees.
struct Tile {
  const Member& member() const { return operands->member; }
  const Plan& plan() const { return member().signature.plan<Plan>(); }
  size_t size() const { return rows * columns; }
  // Where its part of the queries, the keys or the values begins.
  size_t start(Slot slot) const {
    const size_t row = slot == queries ? first_row : first_column;
    const size_t own_head = slot == queries ? head : head / plan().group();
    return row * plan().stride(slot) + own_head * plan().width(slot);
  }
  size_t result_start() const {
    return first_row * plan().result_stride() + head * plan().width(values);
  }
  size_t bias_start() const {
    const BiasStrides& strides = plan().bias_strides;
    return head * strides.head + first_row * strides.query + first_column * strides.key;
  }
  Attention::Rows<const float> input(Slot slot) const {
    return {operands->inputs[slot] + start(slot), plan().stride(slot)};
  }

  const Operands* operands;
  size_t head, first_row, rows, first_column, columns;
  size_t offset;  // Of its weights, in a buffer that holds those of several tiles.
};

// The first key that a query sees, and the end of those that it does.
std::pair<size_t, size_t> visible_keys(const Plan& plan, size_t query) {
  const size_t place = std::max(plan.key_count, plan.query_count) - plan.query_count + query;
  return {place - std::min(place, plan.reach.before),
          std::min(plan.key_count, place + plan.reach.after + 1)};
}

Scalar is_hidden(ExpressionBuilder& in) {
  return equal(in.input(bias), -std::numeric_limits<float>::infinity());
}

// A hidden key gets the lowest finite score, so that a query that sees no key does not give NaN.
const ScalarExpression& biasing() {
  static const ScalarExpression expression = [] {
    ExpressionBuilder in;
    const Scalar biased = in.input(0) + in.input(bias);
    return in.finish({{select(is_hidden(in), std::numeric_limits<float>::lowest(), biased)}});
  }();
  return expression;
}

// Zeroes the weights that are hidden or dropped. It is linear, so it serves for their gradient too.
template <bool drops>
const ScalarExpression& zeroing() {
  static const ScalarExpression expression = [] {
    ExpressionBuilder in;
    Scalar weight = in.input(0);
    if (drops) {
      const Scalar share = in.input(rate);
      weight = select(random_uniform(in.input(random_key)) >= share, weight / (1 - share), 0);
    }
    return in.finish({{select(is_hidden(in), 0, weight)}});
  }();
  return expression;
}

// The steps of attention for some tiles. Each `float*` is a buffer with a matrix of queries by keys
// for every tile.
class Steps {
 public:
  Steps(Device& device, std::span<const Tile> tiles)
      : device_(device),
        tiles_(tiles),
        biased_(tiles[0].plan().biased),
        drops_(tiles[0].plan().drops) {}

  // Fills `weights` with the softmax of the scores. It uses `spare` on the way.
  void weigh(float* weights, float* spare) const {
    dot_with([](const Tile& tile) { return tile.input(queries); }, keys, biased_ ? weights : spare);
    if (biased_) map(biasing(), weights, spare);
    const auto is_ragged = [](const Tile& tile) {
      return tile.rows > 1 && tile.plan().reach.after != Reach::unlimited;
    };
    if (std::ranges::any_of(tiles_, is_ragged)) {
      device_.zero(weights, (tiles_.back().offset + tiles_.back().size()) * sizeof(float));
    }
    Normalize& command = softmax(false);
    for (const Tile& tile : tiles_) {
      const size_t rows = is_ragged(tile) ? 1 : tile.rows;
      for (size_t row = 0; row < tile.rows; row += rows) {
        const auto [begin, end] = visible_keys(tile.plan(), tile.first_row + row);
        const size_t at = tile.offset + row * tile.columns + begin - tile.first_column;
        // A softmax saves nothing.
        add_rows(command, {rows, end - begin, spare + at, weights + at, weights + at});
      }
    }
    device_.submit(command);
  }

  // Gives the buffer that holds the result: `to`, or `from` if there is nothing to drop.
  float* drop(float* from, float* to) const {
    if (!biased_ && !drops_) return from;
    map(drops_ ? zeroing<true>() : zeroing<false>(), from, to);
    return to;
  }

  // From the gradient of the weights to that of the scores, which is the bias's too.
  void flow_to_scores(float* weights, const float* of_weights, float* of_scores) const {
    Normalize& command = softmax(true);
    for (const Tile& tile : tiles_) {
      float* y = weights + tile.offset;
      add_rows(command, {.rows = tile.rows,
                         .width = tile.columns,
                         .x = y,
                         .y = y,
                         .saved = y,
                         .dy = of_weights + tile.offset,
                         .dx = {of_scores + tile.offset, true}});
    }
    device_.submit(command);
    if (!biased_) return;
    Copy& copy = new_command<Copy>();
    for (const Tile& tile : tiles_) {
      float* gradient = tile.member().accumulator(bias);
      if (!gradient) continue;
      const BiasStrides& strides = tile.plan().bias_strides;
      copy.blocks.push_back({reinterpret_cast<const std::byte*>(of_scores + tile.offset),
                             reinterpret_cast<std::byte*>(gradient + tile.bias_start()),
                             uint32_t(tile.rows),
                             uint32_t(tile.columns),
                             {int64_t(tile.columns), 1},
                             {int64_t(strides.query), int64_t(strides.key)},
                             true});
    }
    if (!copy.blocks.empty()) device_.submit(copy);
  }

  // result = rows_of(tile) * operand^T, where there is a row for each query.
  void dot_with(auto rows_of, Slot operand, float* result) const {
    Product& product = new_command<Product>();
    for (const Tile& tile : tiles_) {
      const auto [matrix, step] = tile.input(operand);
      product.groups.push_back(
          {tile.rows,
           {Matrix::transposed, tile.plan().width(operand), tile.columns, matrix, step}});
      const auto [rows, stride] = rows_of(tile);
      for (size_t row = 0; row < tile.rows; ++row) {
        product.add_row(rows + row * stride, result + tile.offset + row * tile.columns, nullptr);
      }
    }
    device_.submit(product);
  }

  // rows_of(tile) = weights * operand, which gives a row for each query.
  void mix(const float* weights, Slot operand, auto rows_of) const {
    Product& product = new_command<Product>();
    for (const Tile& tile : tiles_) {
      const auto [rows, stride] = rows_of(tile);
      if (!rows) continue;
      const auto [matrix, step] = tile.input(operand);
      product.groups.push_back(
          {tile.rows, {Matrix::plain, tile.columns, tile.plan().width(operand), matrix, step}});
      for (size_t row = 0; row < tile.rows; ++row) {
        product.add_row(weights + tile.offset + row * tile.columns, rows + row * stride, nullptr);
      }
    }
    if (!product.groups.empty()) device_.submit(product);
  }

  // Adds weights^T * rows_of(tile), which has a row for each key, to the operand's gradient.
  void add_to_gradient(Slot operand, const float* weights, auto rows_of) const {
    Product& product = new_command<Product>();
    for (const Tile& tile : tiles_) {
      float* gradient = tile.operands->gradients[operand];
      if (!gradient) continue;
      product.groups.push_back(
          {tile.columns, {Matrix::scattered, tile.rows, tile.plan().width(operand)}});
      const auto [rows, stride] = rows_of(tile);
      for (size_t row = 0; row < tile.rows; ++row) {
        product.left.push_back(weights + tile.offset + row * tile.columns);
        product.right_rows.push_back(rows + row * stride);
      }
      gradient += tile.start(operand);
      for (size_t row = 0, step = tile.plan().stride(operand); row < tile.columns; ++row) {
        product.add_result_row(gradient + row * step, gradient + row * step);
      }
    }
    if (!product.groups.empty()) device_.submit(product);
  }

 private:
  static Normalize& softmax(bool backward) {
    Normalize& command = new_command<Normalize>();
    command.kind = Normalize::Kind::softmax, command.backward = backward;
    return command;
  }

  // Tiles have the same offsets in every buffer, so neighbours of one width make one matrix.
  static void add_rows(Normalize& command, const Normalize::Item& item) {
    Normalize::Item* last = command.items.empty() ? nullptr : &command.items.back();
    if (last && last->width == item.width && last->x + last->rows * last->width == item.x) {
      last->rows += item.rows;
    } else {
      command.items.push_back(item);
    }
  }

  // The expression's input 0 is `from`, and any other input is the operand in that slot.
  void map(const ScalarExpression& expression, float* from, float* to) const {
    Map& command = new_command<Map>();
    command.expression = &expression, command.domain = DType::float32, command.wanted = 1;
    for (size_t input : expression.inputs) {
      command.dtypes.push_back(tiles_[0].member().signature.operands[input]->dtype);
    }
    command.dtypes.push_back(DType::float32);
    for (const Tile& tile : tiles_) {
      const Plan& plan = tile.plan();
      const BiasStrides& strides = plan.bias_strides;
      // One long row is quicker than many short ones, where the bias and the draws allow it.
      const bool flat = strides.query == 0 && strides.key == 0 && tile.columns == plan.key_count;
      const auto width = uint32_t(flat ? tile.size() : tile.columns);
      const auto matrix_in = [&](float* buffer) {
        return Map::Argument{reinterpret_cast<std::byte*>(buffer + tile.offset), width};
      };
      const size_t row = tile.head * plan.query_count + tile.first_row;
      command.blocks.push_back({uint32_t(tile.size() / width), width,
                                uint32_t(row * plan.key_count + tile.first_column),
                                uint32_t(plan.key_count)});
      for (size_t input : expression.inputs) {
        if (input == 0) {
          command.arguments.push_back(matrix_in(from));
        } else if (input == bias) {
          auto* first = reinterpret_cast<std::byte*>(tile.member().input(bias) + tile.bias_start());
          command.arguments.push_back({first, uint32_t(strides.query), strides.key == 0});
        } else {
          command.arguments.push_back({tile.member().input<std::byte>(input), 0, true});
        }
      }
      command.arguments.push_back(matrix_in(to));
    }
    device_.submit(command);
  }

  Device& device_;
  std::span<const Tile> tiles_;
  bool biased_, drops_;
};

// Multiplies arrays that are like the queries by their members' scales.
class Scaling {
 public:
  Scaling() {
    static const ScalarExpression expression = [] {
      ExpressionBuilder in;
      const Scalar first = in.input(0);
      return in.finish({{first * in.input(1)}});
    }();
    command_.expression = &expression, command_.domain = DType::float32, command_.wanted = 1;
    std::fill_n(command_.dtypes.extend(3), 3, DType::float32);
  }

  void add(const Member& member, float* from, Destination to) {
    command_.blocks.push_back({1, uint32_t(member.signature.size(queries))});
    command_.arguments.append({{reinterpret_cast<std::byte*>(from)},
                               {member.input<std::byte>(scale), 0, true},
                               {reinterpret_cast<std::byte*>(to.data), 0, false, !to.overwrite}});
  }
  void submit(Device& device) const {
    if (!command_.blocks.empty()) device.submit(command_);
  }

 private:
  Map& command_ = new_command<Map>();
};

// Of the members that have any queries.
std::vector<Operands> prepare(Batch& batch) {
  std::vector<Operands> all;
  Scaling scaling;
  Copy& copy = new_command<Copy>();
  for (const Member member : batch) {
    if (member.signature.size(queries) == 0) continue;
    float* scaled = batch.temporary(member.signature.size(queries));
    scaling.add(member, member.input(queries), {scaled, true});
    all.push_back(
        {member, {scaled, joined(batch, member, keys, copy), joined(batch, member, values, copy)}});
  }
  scaling.submit(batch.device());
  if (!copy.blocks.empty()) batch.device().submit(copy);
  return all;
}

// Calls run(steps, buffers) for the tiles of a batch, as many at a time as fit the buffers.
template <size_t buffer_count>
void for_each_run(Batch& batch, std::span<const Operands> all, auto run) {
  // A device that saves on launches takes many tiles at once. Others keep theirs in cache.
  const size_t preferred = batch.device().policy().save_launches ? 1 << 24 : 1 << 14;
  constexpr size_t least_rows = 128;  // With fewer, the products would be slow.
  constexpr size_t least_causal_rows = 36;
  std::vector<Tile> tiles;
  size_t total = 0, largest = 0;
  for (const Operands& operands : all) {
    const Plan& plan = operands.member.signature.plan<Plan>();
    size_t step = std::max(least_rows, preferred / plan.key_count);
    // A causal tile wastes a triangle of scores, which in a short text is nearly half of them.
    if (plan.reach.after == 0 && !batch.device().policy().save_launches) {
      step = std::min(step, std::max(least_causal_rows, plan.key_count / 4));
    }
    for (size_t head = 0; head < plan.heads; ++head) {
      for (size_t row = 0; row < plan.query_count; row += step) {
        const size_t rows = std::min(step, plan.query_count - row);
        const size_t begin = visible_keys(plan, row).first;
        const size_t end = visible_keys(plan, row + rows - 1).second;
        tiles.push_back({&operands, head, row, rows, begin, end - begin});
        total += tiles.back().size();
        largest = std::max(largest, tiles.back().size());
      }
    }
  }
  const size_t room = std::max(largest, std::min(total, preferred));
  std::array<float*, buffer_count> buffers;
  for (float*& buffer : buffers) buffer = batch.temporary(room);

  for (size_t first = 0, end = 0; first < tiles.size(); first = end) {
    for (size_t used = 0; end < tiles.size() && used + tiles[end].size() <= room; ++end) {
      tiles[end].offset = std::exchange(used, used + tiles[end].size());
    }
    run(Steps(batch.device(), std::span(tiles).subspan(first, end - first)), buffers);
  }
}

// Where the gradient of the keys or the values is added up, or null if none is wanted.
float* joined_gradient(Batch& batch, const Member& member, Slot slot) {
  const Signature& signature = member.signature;
  if (signature.operands.size() == slot_count) return member.accumulator(slot);
  const size_t size = signature.plan<Plan>().key_count * signature.plan<Plan>().stride(slot);
  float* whole = batch.temporary(size);
  batch.device().zero(whole, size * sizeof(float));
  return whole;
}

// Passes on the gradients that were gathered in temporaries.
void hand_over(Device& device, std::span<const Operands> all) {
  Scaling scaling;
  for (const auto& [member, inputs, gradients] : all) {
    if (gradients[queries]) scaling.add(member, gradients[queries], member.destination(queries));
  }
  scaling.submit(device);
  Copy& copy = new_command<Copy>();
  for (const Operands& operands : all) {
    const Signature& signature = operands.member.signature;
    if (signature.operands.size() == slot_count) continue;
    for (Slot slot : {keys, values}) {
      for_each_piece(signature, slot, [&](size_t piece, size_t offset) {
        copy.add_run(operands.gradients[slot] + offset, operands.member.destination(piece),
                     signature.size(piece));
      });
    }
  }
  if (!copy.blocks.empty()) device.submit(copy);
}

}  // namespace

void forward_in_steps(Batch& batch) {
  for_each_run<2>(batch, prepare(batch), [](const Steps& steps, auto buffers) {
    const auto [weights, spare] = buffers;
    steps.weigh(weights, spare);
    steps.mix(steps.drop(weights, spare), values, [](const Tile& tile) {
      return std::pair(tile.member().output() + tile.result_start(), tile.plan().result_stride());
    });
  });
}

void backward_in_steps(Batch& batch) {
  std::vector<Operands> all = prepare(batch);
  for (auto& [member, inputs, gradients] : all) {
    const size_t size = member.signature.size(queries);
    gradients = {member.needs_gradient(queries) ? batch.temporary(size) : nullptr,
                 joined_gradient(batch, member, keys), joined_gradient(batch, member, values)};
  }
  for_each_run<3>(batch, all, [](const Steps& steps, auto buffers) {
    const auto [weights, first, second] = buffers;
    const auto dy = [](const Tile& tile) {
      return std::pair(tile.member().gradient() + tile.result_start(), tile.plan().result_stride());
    };
    steps.weigh(weights, first);
    steps.add_to_gradient(values, steps.drop(weights, first), dy);

    steps.dot_with(dy, values, first);
    const float* of_weights = steps.drop(first, second);
    float* of_scores = of_weights == first ? second : first;
    steps.flow_to_scores(weights, of_weights, of_scores);
    steps.mix(of_scores, keys, [](const Tile& tile) {
      float* gradient = tile.operands->gradients[queries];
      return std::pair(gradient ? gradient + tile.start(queries) : nullptr,
                       tile.plan().stride(queries));
    });
    steps.add_to_gradient(keys, of_scores, [](const Tile& tile) { return tile.input(queries); });
  });
  hand_over(batch.device(), all);
}

}  // namespace plait::attention
