// Rewrites of the pending part of a tape that leave fewer nodes to schedule and to run.
#pragma once

#include "passes/rewrites.h"

namespace plait {

// Folds each elementwise node whose one use is another into that one, so that no buffer lies
// between them, forward or backward.
void fuse_elementwise(Rewrites& rewrites, NodeRange range);

// Makes one node, with several results, of neighbouring products of one input with different
// weights.
void merge_products(Rewrites& rewrites, NodeRange range);

// Words recur, so their lookups do too, and the first few operations on them. This removes the
// repeats, and points the users of every node that has moved to its new place.
void eliminate_repeats(Rewrites& rewrites, NodeRange range);

inline void run_passes(Rewrites& rewrites, NodeRange range) {
  rewrites.round(range, [&] {
    rewrites.tape.take_bypassed(range.first, [&](Node& node) { rewrites.remove(node); });
    fuse_elementwise(rewrites, range);
    merge_products(rewrites, range);
    eliminate_repeats(rewrites, range);
  });
}

// Whether a pass may remove the node.
inline bool is_removable(const Node& node) {
  return node.state == Node::State::pending && node.handles == 0 && !node.is_shared();
}

[[gnu::noinline]] inline const Signature* note_combination(const Signature& first,
                                                           Signature::Combination found) {
  // A signature that meets very many others would make the search slower than working it out.
  if (first.combinations.size() < 16) first.combinations.push_back(found);
  return found.result;
}

// What `combine` gives for two signatures, worked out once for each tape.
[[gnu::always_inline]] inline const Signature* combination(const Signature& first, size_t slot,
                                                           const Signature& second, auto combine) {
  for (const Signature::Combination& known : first.combinations) {
    if (known.other == &second && known.slot == slot) return known.result;
  }
  return note_combination(first, {slot, &second, combine()});
}

}  // namespace plait
