// What the primitives of attention work out about their operands.
#pragma once

#include "backend/attention.h"
#include "graph/batch.h"

namespace plait::attention {

// The operands of `attention`. Further pieces of keys and values follow these, in pairs. The bias
// and the rate of dropout are zero if the attributes say that there is none.
enum Slot : size_t { queries, keys, values, scale, bias, rate, random_key, slot_count };

struct Plan {
  size_t group() const { return heads / key_heads; }
  // Between the rows of an operand of that kind. Results are like `values`, with all the heads.
  size_t stride(Slot slot) const { return (slot == queries ? heads : key_heads) * width(slot); }
  size_t width(Slot slot) const { return slot == values ? layout.value_width : layout.key_width; }
  size_t result_stride() const { return heads * layout.value_width; }

  size_t heads, key_heads, query_count, key_count;
  PageLayout layout;
  Reach reach;
  bool biased, drops;
  BiasStrides bias_strides = {};
};

// Throws unless the shape broadcasts to (heads, queries, keys).
BiasStrides broadcast_bias(const Shape& shape, size_t heads, size_t queries, size_t keys);

// Calls visit(its slot, its offset in the whole) for each piece of the keys or of the values.
void for_each_piece(const Signature& signature, Slot slot, auto visit) {
  visit(size_t{slot}, size_t{0});
  size_t offset = signature.size(slot);
  for (size_t piece = slot_count + (slot == values); piece < signature.operands.size();
       piece += 2) {
    visit(piece, offset);
    offset += signature.size(piece);
  }
}

// A member's keys or values as one array. If they are in pieces, `copy` is to join them.
const float* joined(Batch& batch, const Member& member, Slot slot, Copy& copy);

// Attention and its gradients from products and softmaxes, which every back end has.
void forward_in_steps(Batch& batch);
void backward_in_steps(Batch& batch);

std::shared_ptr<const Primitive> cached_primitive();

}  // namespace plait::attention
