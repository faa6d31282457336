// One layer's pass through a Cache: it rotates the new rows, appends their keys and values, and has
// their queries attend to all that the cache then holds.
//
// No operand or attribute tells the cache's length, so one signature serves every step.
#include "ops/attention/plan.h"
#include "values/cache.h"

namespace plait::attention {
namespace {

class Cached final : public Primitive {
 public:
  Cached() : Primitive("cached_attention", {"layer", "heads", "key_heads", "causal", "window"}) {}

  Type infer(Signature& signature) const override {
    signature.expect_operands(extra, extra + 2);
    const std::span<const int64_t> attributes = signature.attributes;
    const Shape& shape = signature.shape(rows);
    const int64_t heads = attributes[1], all_heads = heads + 2 * attributes[2];
    if (*std::ranges::min_element(attributes) < 0 || all_heads == 0 || shape.rank() != 2 ||
        shape[1] % all_heads != 0 || signature.size(factor) != 1) {
      fail(Fault::value, "expected rows of ", all_heads, " heads and one scale, got shape ", shape);
    }
    const int64_t width = shape[1] / all_heads;
    size_t pairs = 0;
    if (signature.operands.size() == extra + 2) {
      const Shape& turns = signature.shape(extra);
      if (turns.rank() != 2 || turns[0] != shape[0] || 2 * turns[1] > width ||
          turns != signature.shape(extra + 1)) {
        fail(Fault::value, "expected cosines and sines for each row, got shape ", turns);
      }
      pairs = size_t(turns[1]);
    }
    signature.pure = false;
    signature.work = size_t(shape.size()) * (2 * size_t(shape[0]) + 256);  // It is a guess.
    signature.set_plan(Step{size_t(attributes[0]), size_t(heads), size_t(attributes[2]),
                            size_t(width), size_t(shape[0]), pairs,
                            Reach(attributes[3] != 0, size_t(attributes[4]))});
    return Shape{shape[0], heads * width};
  }

  void forward(Batch& batch) const override {
    Attention& command = new_command<Attention>();
    for (const Member member : batch) add_heads(member, command);
    batch.device().submit(command);
    for (const Member member : batch) use_of(member).finish_layer();
  }

  void backward(Batch&) const override {
    fail(Fault::state,
         "[attention] expected a gradient that need not pass through a cache of frozen weights; "
         "unfreeze one of the model's parameters before the cache is made");
  }

 private:
  // Each row has the queries, and then any keys and values. `after` is any tensor that is ready
  // only once the earlier tokens are. Then may come a bias, or else cosines and sines.
  enum Operand : size_t { rows, use, after, factor, extra };

  struct Step {
    size_t layer, heads, key_heads, width, count, pairs;
    Reach reach;
  };

  static CacheUse& use_of(const Member& member) {
    const Array* array = member.array(use);
    const auto* found =
        array ? std::any_cast<std::shared_ptr<CacheUse>>(&array->attachment) : nullptr;
    if (!found) fail(Fault::state, "expected a cache on the CPU");
    return **found;
  }

  static void add_heads(const Member& member, Attention& command) {
    const Signature& signature = member.signature;
    const Step& step = signature.plan<Step>();
    const CacheUse& pass = use_of(member);
    const Cache& cache = pass.cache();
    const size_t appended = step.key_heads ? step.count : 0;
    if (step.layer >= cache.layers || step.width != cache.layout.key_width ||
        step.heads % cache.heads != 0 || (step.key_heads && step.key_heads != cache.heads) ||
        pass.held() + appended != cache.length()) {
      fail(Fault::state, "expected one pass through each layer of a cache that fits the rows");
    }
    const size_t group = step.heads / cache.heads, stride = size_t(signature.shape(rows)[1]);
    const bool biased = signature.operands.size() == extra + 1;
    Attention::Head head{.appended = appended,
                         .query_count = step.count,
                         .group = group,
                         .scale = *member.input(factor),
                         .reach = step.reach,
                         .pairs = step.pairs};
    if (step.pairs) head.cosines = member.input(extra), head.sines = member.input(extra + 1);
    if (biased) {
      head.bias_strides =
          broadcast_bias(signature.shape(extra), step.heads, step.count, cache.length());
    }
    const float* input = member.input(rows);
    for (size_t index = 0; index < cache.heads; ++index) {
      pass.locate(head, step.layer, index);
      if (appended) {
        head.keys = {input + (step.heads + index) * step.width, stride};
        head.values = {head.keys.data + cache.heads * step.width, stride};
      }
      head.queries = {input + index * group * step.width, stride};
      head.results = {member.output() + index * group * step.width, step.heads * step.width};
      if (biased) head.bias = member.input(extra) + index * group * head.bias_strides.head;
      command.heads.push_back(head);
    }
  }
};

}  // namespace

std::shared_ptr<const Primitive> cached_primitive() { return std::make_shared<Cached>(); }

}  // namespace plait::attention
