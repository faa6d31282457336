#include "graph/numbering.h"

#include <algorithm>

namespace plait {

uint64_t Numbering::older_shift(NodeId id) const {
  return std::prev(std::ranges::upper_bound(older_, id, {}, &Run::first))->shift;
}

std::optional<Ref> Numbering::find(const Place& place) const {
  const uint64_t serial = place.serial();
  uint64_t shift = last_.shift;
  if (serial < last_.serial()) {
    const auto next = std::ranges::upper_bound(older_, serial, {}, &Run::serial);
    if (next == older_.begin()) return std::nullopt;
    shift = std::prev(next)->shift;
    if (serial - shift >= (next == older_.end() ? last_ : *next).first) return std::nullopt;
  }
  return Ref{{NodeId(serial - shift), place.ref.offset}, place.ref.type};
}

void Numbering::keep_first(NodeId length, size_t size) {
  if (last_.first < length) older_.push_back(last_);
  while (!older_.empty() && older_.back().first >= length) older_.pop_back();
  last_ = {length, last_.shift + size - length};
}

Numbering Numbering::keeping(std::span<const NodeId> survivors, size_t size) const {
  Numbering next;
  for (NodeId id = 0; id < survivors.size(); ++id) {
    const uint64_t shift = serial_of(survivors[id]) - id;
    if (next.older_.empty() || next.older_.back().shift != shift)
      next.older_.push_back({id, shift});
  }
  next.last_ = {NodeId(survivors.size()), last_.shift + size - survivors.size()};
  return next;
}

}  // namespace plait
