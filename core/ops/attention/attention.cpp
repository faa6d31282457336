// softmax(scale * queries * keys^T + bias) * values, for each head. Members may differ in every
// extent.
#include "ops/attention/plan.h"
#include "ops/registry.h"

namespace plait {
namespace attention {
namespace {

// Keys and values go to pages a few heads at a time, so that they are still in cache when read.
void forward_by_pages(Batch& batch) {
  constexpr size_t preferred_words = 96 << 10;
  size_t total = 0, largest = 0, page_count = 0;
  Copy& copy = new_command<Copy>();
  SmallVector<const float*, 64> inputs;
  for (const Member member : batch) {
    const Plan& plan = member.signature.plan<Plan>();
    const size_t pages = PageLayout::pages_for(plan.key_count);
    page_count += pages;
    total += plan.key_heads * pages * plan.layout.words;
    largest = std::max(largest, pages * plan.layout.words);
    for (Slot slot : {keys, values}) inputs.push_back(joined(batch, member, slot, copy));
  }
  if (!copy.blocks.empty()) batch.device().submit(copy);
  const size_t room = std::max(largest, std::min(total, preferred_words));
  float* const buffer = batch.temporary(room);

  // A member's heads share a list of pages, and each has its own offset from those.
  std::vector<float*> pages;
  pages.reserve(page_count);
  Attention& command = new_command<Attention>();
  size_t used = 0;
  for (size_t at = 0; at < batch.size(); ++at) {
    const Member member = batch[at];
    const Plan& plan = member.signature.plan<Plan>();
    const size_t count = PageLayout::pages_for(plan.key_count), group = plan.group();
    for (size_t page = 0; page < count; ++page) pages.push_back(buffer + page * plan.layout.words);
    for (size_t head = 0; head < plan.key_heads && plan.query_count > 0; ++head) {
      if (used + count * plan.layout.words > room) {
        batch.device().submit(command);
        command.clear(), used = 0;
      }
      const size_t key_column = head * plan.width(keys), value_column = head * plan.width(values);
      command.heads.push_back(
          {.layout = &plan.layout,
           .pages = &pages[pages.size() - count],
           .offset = used,
           .appended = plan.key_count,
           .keys = {inputs[2 * at] + key_column, plan.stride(keys)},
           .values = {inputs[2 * at + 1] + value_column, plan.stride(values)},
           .query_count = plan.query_count,
           .group = group,
           .queries = {member.input(queries) + group * key_column, plan.stride(queries)},
           .results = {member.output() + group * value_column, plan.result_stride()},
           .scale = *member.input(scale),
           .reach = plan.reach,
           .bias =
               plan.biased ? member.input(bias) + head * group * plan.bias_strides.head : nullptr,
           .bias_strides = plan.bias_strides});
      used += count * plan.layout.words;
    }
  }
  batch.device().submit(command);
}

class Attend final : public Primitive {
 public:
  // With `narrow`, the CPU's forward rounds as a cache of bfloat16 does, and gives the same bits.
  // With `heads`, operands and result are matrices whose rows have that many heads side by side.
  Attend() : Primitive("attention", {"causal", "window", "biased", "drops", "narrow", "heads"}) {}

  DType operand_dtype(size_t slot, DType, DType) const override {
    return slot == random_key ? DType::int64 : DType::float32;
  }

  Type infer(Signature& signature) const override {
    const size_t operands = signature.operands.size();
    signature.expect_operands(slot_count + (operands + slot_count) % 2, SIZE_MAX);
    const std::span<const int64_t> attributes = signature.attributes;
    size_t key_count = checked_length(signature, keys);
    for (size_t slot = slot_count; slot + 1 < operands; slot += 2) {
      key_count += checked_length(signature, slot);
    }
    const Shape asking = by_head(signature, queries), given = by_head(signature, values);
    Plan plan{size_t(asking[1]),
              size_t(given[1]),
              size_t(asking[0]),
              key_count,
              {size_t(asking[2]), size_t(given[2]),
               attributes[4] ? Precision::bfloat16 : Precision::float32},
              {attributes[0] != 0, size_t(std::max<int64_t>(attributes[1], 0))},
              attributes[2] != 0,
              attributes[3] != 0};
    if (plan.reach.after != Reach::unlimited && key_count < plan.query_count) {
      fail(Fault::value, "expected a key for each of ", plan.query_count,
           attributes[0] ? " causal queries" : " queries with a window", ", got ", key_count);
    }
    if (signature.size(scale) != 1 || signature.size(rate) != 1 ||
        signature.size(random_key) != 1) {
      fail(Fault::value, "expected one scale, one rate and one key");
    }
    plan.bias_strides =
        broadcast_bias(signature.shape(bias), plan.heads, plan.query_count, key_count);
    signature.batch_key = 2 * plan.biased + plan.drops;
    signature.work = 1 + plan.heads * plan.query_count * key_count * (asking[2] + given[2] + 32);
    signature.set_plan(plan);
    return attributes[5] > 0 ? Shape{asking[0], asking[1] * given[2]}
                             : Shape{asking[0], asking[1], given[2]};
  }

  void forward(Batch& batch) const override {
    const bool drops = batch[0].signature.plan<Plan>().drops;
    batch.device().is_host() && !drops ? forward_by_pages(batch) : forward_in_steps(batch);
  }

  void backward(Batch& batch) const override { backward_in_steps(batch); }

 private:
  static Shape by_head(const Signature& signature, size_t slot) {
    const Shape& shape = signature.shape(slot);
    const int64_t heads = signature.attributes[5];
    if (heads <= 0) return shape;
    if (shape.rank() != 2 || shape[1] % heads != 0) {
      fail(Fault::value, "expected rows that ", heads, " heads divide, got shape ", shape);
    }
    return {shape[0], heads, shape[1] / heads};
  }

  // Of the piece whose keys are in that slot.
  static size_t checked_length(const Signature& signature, size_t slot) {
    const Shape q = by_head(signature, queries), k = by_head(signature, slot);
    const Shape v = by_head(signature, slot + 1), first = by_head(signature, values);
    if (q.rank() != 3 || k.rank() != 3 || v.rank() != 3 || q[2] != k[2] ||
        k.first(2) != v.first(2) || v.from(1) != first.from(1)) {
      fail(Fault::value,
           "expected queries of shape (n, heads, width), keys of shape (m, key heads, ",
           "width) and values of shape (m, key heads, any width), got ", q, ", ", k, " and ", v);
    }
    if (k.size() == 0 || v.size() == 0) {
      fail(Fault::value, "expected keys and values that are not empty, got shapes ", k, " and ", v);
    }
    if (q[1] == 0 || q[1] % k[1] != 0) {
      fail(Fault::value, "expected as many heads of queries for each of ", k[1],
           " heads of keys, got ", q[1], " in all");
    }
    return size_t(k[0]);
  }
};

}  // namespace

BiasStrides broadcast_bias(const Shape& shape, size_t heads, size_t queries, size_t keys) {
  BiasStrides strides;
  const std::pair<size_t*, size_t> axes[] = {
      {&strides.key, keys}, {&strides.query, queries}, {&strides.head, heads}};
  for (size_t back = 0, stride = 1; back < shape.rank(); ++back) {
    const auto length = size_t(shape[shape.rank() - 1 - back]);
    if (back > 2 || (length != 1 && length != axes[back].second)) {
      fail(Fault::value, "expected a bias that broadcasts to (heads, queries, keys) = (", heads,
           ", ", queries, ", ", keys, "), got shape ", shape);
    }
    *axes[back].first = length == 1 ? 0 : stride;
    stride *= length;
  }
  return strides;
}

const float* joined(Batch& batch, const Member& member, Slot slot, Copy& copy) {
  const Signature& signature = member.signature;
  if (signature.operands.size() == slot_count) return member.input(slot);
  const Plan& plan = signature.plan<Plan>();
  float* const whole = batch.temporary(plan.key_count * plan.stride(slot));
  for_each_piece(signature, slot, [&](size_t piece, size_t offset) {
    copy.add_run(member.input(piece), whole + offset, signature.size(piece));
  });
  return whole;
}

}  // namespace attention

Primitives attention_primitives() {
  return {std::make_shared<attention::Attend>(), attention::cached_primitive()};
}

}  // namespace plait
