// How a tensor finds its node. A tape drops nodes when it is cut back, restarted or compacted, and
// the others may then move. So each node has a serial number too, which never changes and is never
// used again.
#pragma once

#include <optional>

#include "graph/node.h"

namespace plait {

class Numbering {
 public:
  // A tensor as the tape was when it was made. Its node's serial number is `ref.node + shift`.
  struct Place {
    uint64_t serial() const { return ref.node + shift; }

    Ref ref;
    uint64_t shift;
  };

  uint64_t shift_of(NodeId id) const { return id >= last_.first ? last_.shift : older_shift(id); }
  Place place_of(Ref ref) const { return {ref, shift_of(ref.node)}; }
  // Whether the place can be used as it is, which is the usual case.
  bool is_current(const Place& place) const { return place.shift == last_.shift; }
  // Nothing if its node has been dropped.
  std::optional<Ref> find(const Place& place) const;
  // The serial number that the node with this id has, or will have when it is recorded.
  uint64_t serial_of(NodeId id) const { return id + shift_of(id); }

  // These tell it what becomes of a tape that has `size` nodes. If they throw, nothing changes.
  void keep_first(NodeId length, size_t size);
  // The survivors are in order, and move to the start of the tape.
  Numbering keeping(std::span<const NodeId> survivors, size_t size) const;

 private:
  // Nodes whose serial numbers are consecutive, up to the next run.
  struct Run {
    uint64_t serial() const { return first + shift; }

    NodeId first = 0;
    uint64_t shift = 0;
  };

  [[gnu::noinline]] uint64_t older_shift(NodeId id) const;

  std::vector<Run> older_;
  Run last_;  // It takes the nodes that are recorded from now on.
};

}  // namespace plait
