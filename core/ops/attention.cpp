// Attention with several heads: softmax(queries * keys^T) * values, on each head's own columns.
//
// The products read and write a head's columns where they lie. The weights exist only for a few
// heads at a time, so they stay in cache, and backward computes them again.
#include <algorithm>
#include <array>
#include <limits>

#include "base/error.h"
#include "graph/batch.h"
#include "ops/registry.h"

namespace plait {
namespace {
// This folder is compiled as one unit, and the short names below are for this file alone.
namespace attention {

// The last three are optional, and come together: bools that say which keys each query may see,
// the rate of dropout on the weights, and its random key.
enum Slot : size_t { queries, keys, values, visible, rate, random_key, slot_count };

struct Plan {
  size_t weight_count() const { return query_count * key_count; }  // Of one head.
  size_t head_width() const { return width / heads; }

  size_t heads, query_count, key_count, width;
  // How `visible` broadcasts. Each is zero along an axis where it repeats.
  size_t head_stride = 0, query_stride = 0, key_stride = 0;
};

// One head of one member.
struct Head {
  const Plan& plan() const { return member.signature.plan<Plan>(); }
  size_t first_column() const { return index * plan().head_width(); }
  const float* input(Slot slot) const { return member.input(slot) + first_column(); }

  Member member;
  size_t index;
  size_t offset;  // Of its weights, in a buffer that holds those of several heads.
};

using Heads = std::span<const Head>;

// A hidden key gets the lowest finite score, so that a query that sees no key does not give NaN.
const Expression& masking() {
  static const Expression expression = [] {
    ExpressionBuilder in;
    const Scalar score = in.input(0), seen = in.input(visible);
    return in.finish({{select(seen, score, std::numeric_limits<float>::lowest())}});
  }();
  return expression;
}

// Zeroes the weights that are hidden or dropped. It is linear, so it serves for their gradient too.
const Expression& dropping() {
  static const Expression expression = [] {
    ExpressionBuilder in;
    const Scalar weight = in.input(0), seen = in.input(visible), share = in.input(rate);
    const Scalar kept = seen * (random_uniform(in.input(random_key)) >= share);
    return in.finish({{select(kept, weight / (1 - share), 0)}});
  }();
  return expression;
}

// The steps of attention for some heads. Each `float*` is a buffer with a matrix of queries by keys
// for every head.
class Steps {
 public:
  Steps(Device& device, Heads heads)
      : device_(device),
        heads_(heads),
        drops_(heads[0].member.signature.operands.size() > visible) {}

  // Fills `weights` with the softmax of the scores. It uses `spare` on the way.
  void weigh(float* weights, float* spare) const {
    dot_with([](const Head& head) { return head.input(queries); }, keys, drops_ ? weights : spare);
    if (drops_) map(masking(), weights, spare);
    softmax(spare, weights, nullptr, nullptr);
  }

  // Gives the buffer that holds the result: `to`, or `from` if there is nothing to drop.
  float* drop(float* from, float* to) const {
    if (drops_) map(dropping(), from, to);
    return drops_ ? to : from;
  }

  // With `dy`, it is the backward pass, and fills `dx`.
  void softmax(const float* x, float* y, const float* dy, float* dx) const {
    Normalize& command = new_command<Normalize>();
    command.kind = Normalize::Kind::softmax, command.backward = dy != nullptr;
    for (const Head& head : heads_) {
      command.items.push_back({.rows = head.plan().query_count,
                               .width = head.plan().key_count,
                               .x = x + head.offset,
                               .y = y + head.offset,
                               .saved = y + head.offset,  // A softmax saves nothing.
                               .extra = nullptr,
                               .extra_repeated = false,
                               .dy = dy ? dy + head.offset : nullptr,
                               .dx = Destination{dx, true} + head.offset});
    }
    device_.submit(command);
  }

  // result = rows_of(head) * operand^T, where there is a row for each query.
  void dot_with(auto rows_of, Slot operand, float* result) const {
    Product& product = new_command<Product>();
    for (const Head& head : heads_) {
      const Plan& plan = head.plan();
      product.groups.push_back({plan.query_count,
                                {Matrix::transposed, plan.head_width(), plan.key_count,
                                 head.input(operand), plan.width}});
      const float* rows = rows_of(head);
      for (size_t row = 0; row < plan.query_count; ++row) {
        product.add_row(rows + row * plan.width, result + head.offset + row * plan.key_count,
                        nullptr);
      }
    }
    device_.submit(product);
  }

  // destination_of(head) = weights * operand, which gives a row for each query.
  void mix(const float* weights, Slot operand, auto destination_of) const {
    Product& product = new_command<Product>();
    for (const Head& head : heads_) {
      const Plan& plan = head.plan();
      const Destination to = destination_of(head) + head.first_column();
      if (!to.data) continue;
      product.groups.push_back(
          {plan.query_count,
           {Matrix::plain, plan.key_count, plan.head_width(), head.input(operand), plan.width}});
      for (size_t row = 0; row < plan.query_count; ++row) {
        float* out = to.data + row * plan.width;
        product.add_row(weights + head.offset + row * plan.key_count, out,
                        to.overwrite ? nullptr : out);
      }
    }
    if (!product.groups.empty()) device_.submit(product);
  }

  // Adds weights^T * rows_of(head), which has a row for each key, to the operand's gradient.
  void add_to_gradient(Slot operand, const float* weights, auto rows_of) const {
    Product& product = new_command<Product>();
    for (const Head& head : heads_) {
      const Plan& plan = head.plan();
      float* gradient = head.member.accumulator(operand);
      if (!gradient) continue;
      product.groups.push_back(
          {plan.key_count, {Matrix::scattered, plan.query_count, plan.head_width()}});
      const float* rows = rows_of(head);
      for (size_t row = 0; row < plan.query_count; ++row) {
        product.left.push_back(weights + head.offset + row * plan.key_count);
        product.right_rows.push_back(rows + row * plan.width);
      }
      for (size_t row = 0; row < plan.key_count; ++row) {
        float* out = gradient + head.first_column() + row * plan.width;
        product.add_result_row(out, out);
      }
    }
    if (!product.groups.empty()) device_.submit(product);
  }

 private:
  // The expression's input 0 is `from`, and any other input is the operand in that slot.
  void map(const Expression& expression, float* from, float* to) const {
    Map& command = new_command<Map>();
    command.expression = &expression, command.domain = DType::float32, command.wanted = 1;
    for (size_t input : expression.inputs) {
      command.dtypes.push_back(heads_[0].member.signature.operands[input]->dtype);
    }
    command.dtypes.push_back(DType::float32);
    for (const Head& head : heads_) {
      const Plan& plan = head.plan();
      // One long row is quicker than many short ones, where the mask allows it.
      const bool flat = plan.query_stride == 0 && plan.key_stride == 0;
      const auto width = uint32_t(flat ? plan.weight_count() : plan.key_count);
      const auto matrix_in = [&](float* buffer) {
        return Map::Argument{reinterpret_cast<std::byte*>(buffer + head.offset), width, false,
                             false};
      };
      command.blocks.push_back({uint32_t(plan.weight_count() / width), width,
                                uint32_t(head.index * plan.weight_count()), width});
      for (size_t input : expression.inputs) {
        if (input == 0) {
          command.arguments.push_back(matrix_in(from));
        } else if (input == visible) {
          std::byte* mask = head.member.input<std::byte>(visible) + head.index * plan.head_stride;
          command.arguments.push_back(
              {mask, uint32_t(plan.query_stride), plan.key_stride == 0, false});
        } else {
          command.arguments.push_back({head.member.input<std::byte>(input), 0, true, false});
        }
      }
      command.arguments.push_back(matrix_in(to));
    }
    device_.submit(command);
  }

  Device& device_;
  Heads heads_;
  bool drops_;
};

// Calls run(steps, buffers) for the heads of a batch, as many at a time as fit the buffers.
template <size_t buffer_count>
void for_each_run(Batch& batch, auto run) {
  // A device that saves on launches takes many heads at once. Others keep theirs in cache.
  const size_t preferred = batch.device().policy().save_launches ? 1 << 24 : 1 << 14;
  size_t total = 0, largest = 0;
  for (const Member member : batch) {
    const Plan& plan = member.signature.plan<Plan>();
    total += plan.heads * plan.weight_count();
    largest = std::max(largest, plan.weight_count());
  }
  if (total == 0) return;
  const size_t room = std::max(largest, std::min(total, preferred));
  std::array<float*, buffer_count> buffers;
  for (float*& buffer : buffers) buffer = batch.temporary(room);

  std::vector<Head> heads;
  size_t used = 0;
  for (const Member member : batch) {
    const Plan& plan = member.signature.plan<Plan>();
    for (size_t index = 0; index < plan.heads && plan.query_count > 0; ++index) {
      if (used + plan.weight_count() > room) {
        run(Steps(batch.device(), heads), buffers);
        heads.clear(), used = 0;
      }
      heads.push_back({member, index, used});
      used += plan.weight_count();
    }
  }
  run(Steps(batch.device(), heads), buffers);
}

// The queries have been scaled already. Members may differ in every extent.
class Attention final : public Primitive {
 public:
  Attention() : Primitive("attention", {"heads"}) {}

  DType operand_dtype(size_t slot, DType, DType) const override {
    return slot == visible ? DType::boolean : slot == random_key ? DType::int64 : DType::float32;
  }

  Type infer(Signature& signature) const override {
    const bool drops = signature.operands.size() > visible;
    signature.expect_operands(drops ? slot_count : visible, slot_count);
    const Shape &asking = signature.shape(queries), &asked = signature.shape(keys);
    if (asking.rank() != 2 || asked.rank() != 2 || asked != signature.shape(values) ||
        asking[1] != asked[1] || asked.size() == 0) {
      fail(Fault::value, "expected queries of shape (n, width), and keys and values of one shape ",
           "(m, width) that is not empty, got ", asking, ", ", asked, " and ",
           signature.shape(values));
    }
    const int64_t heads = signature.attributes[0];
    if (heads < 1 || asking[1] % heads != 0) {
      fail(Fault::value, "expected a width that ", heads, " heads divide, got ", asking[1]);
    }
    Plan plan{size_t(heads), size_t(asking[0]), size_t(asked[0]), size_t(asking[1])};
    if (plan.weight_count() > Shape::max_size) {
      fail(Fault::value, "expected at most ", Shape::max_size, " pairs of a query and a key, got ",
           plan.query_count, " queries and ", plan.key_count, " keys");
    }
    if (drops) plan_mask(signature, {heads, asking[0], asked[0]}, plan);
    signature.batch_key = drops;
    signature.work = 1 + plan.weight_count() * (2 * plan.width + 32 * plan.heads);
    signature.set_plan(plan);
    return asking;
  }

  void forward(Batch& batch) const override {
    for_each_run<2>(batch, [](const Steps& steps, auto buffers) {
      const auto [weights, spare] = buffers;
      steps.weigh(weights, spare);
      steps.mix(steps.drop(weights, spare), values,
                [](const Head& head) { return Destination{head.member.output(), true}; });
    });
  }

  void backward(Batch& batch) const override {
    for_each_run<3>(batch, [](const Steps& steps, auto buffers) {
      const auto [weights, first, second] = buffers;
      const auto dy = [](const Head& head) { return head.member.gradient() + head.first_column(); };
      steps.weigh(weights, first);
      steps.add_to_gradient(values, steps.drop(weights, first), dy);

      steps.dot_with(dy, values, first);
      const float* of_weights = steps.drop(first, second);
      float* of_scores = of_weights == first ? second : first;
      steps.softmax(weights, weights, of_weights, of_scores);
      steps.mix(of_scores, keys,
                [](const Head& head) { return Destination{head.member.accumulator(queries)}; });
      steps.add_to_gradient(keys, of_scores, [](const Head& head) { return head.input(queries); });
    });
  }

 private:
  static void plan_mask(const Signature& signature, const std::array<int64_t, 3>& lengths,
                        Plan& plan) {
    if (signature.size(rate) != 1 || signature.size(random_key) != 1) {
      fail(Fault::value, "expected one rate and one key, got ", signature.shape(rate), " and ",
           signature.shape(random_key));
    }
    const Shape& mask = signature.shape(visible);
    size_t* const strides[] = {&plan.head_stride, &plan.query_stride, &plan.key_stride};
    for (size_t back = 1, stride = 1; back <= mask.rank(); ++back) {
      const int64_t length = mask[mask.rank() - back];
      if (back > 3 || (length != 1 && length != lengths[3 - back])) {
        fail(Fault::value, "expected a mask that broadcasts to (heads, queries, keys) = (",
             lengths[0], ", ", lengths[1], ", ", lengths[2], "), got shape ", mask);
      }
      *strides[3 - back] = length == 1 ? 0 : stride;
      stride *= size_t(length);
    }
  }
};

}  // namespace attention
}  // namespace

Primitives attention_primitives() { return {std::make_shared<attention::Attention>()}; }

}  // namespace plait
