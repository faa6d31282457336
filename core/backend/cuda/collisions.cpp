#include "backend/cuda/collisions.h"

#include <algorithm>
#include <tuple>

#include "base/hash_index.h"

namespace plait::cuda {
namespace {

auto place_of(const Write& write) { return std::tie(write.start, write.end, write.layout); }

// An entry's range of addresses, or of columns.
struct Interval {
  uintptr_t start, end;
  uint32_t entry;
};

// Sorts them, and calls visit on each stretch of intervals that overlap.
void for_each_stretch(std::span<Interval> intervals, auto visit) {
  std::ranges::sort(intervals, {}, &Interval::start);
  for (size_t first = 0, next; first < intervals.size(); first = next) {
    uintptr_t end = intervals[first].end;
    for (next = first + 1; next < intervals.size() && intervals[next].start < end; ++next) {
      end = std::max(end, intervals[next].end);
    }
    visit(intervals.subspan(first, next - first));
  }
}

// If the entries are all blocks of one matrix, as the heads of attention are, this turns their
// ranges into their columns.
bool take_columns(std::span<const Write> writes, std::span<Interval> stretch) {
  const uintptr_t origin = stretch[0].start;
  const int64_t stride = writes[stretch[0].entry].layout.row_stride;
  const auto columns_of = [&](Interval range) {
    const uintptr_t column = (range.start - origin) / sizeof(float) % stride;
    return Interval{column, column + writes[range.entry].layout.width, range.entry};
  };
  const auto is_block = [&](Interval range) {
    const Write::Layout& layout = writes[range.entry].layout;
    return layout.step == 1 && layout.row_stride == stride &&
           columns_of(range).end <= uintptr_t(stride);
  };
  if (stride <= 0 || !std::ranges::all_of(stretch, is_block)) return false;
  std::ranges::transform(stretch, stretch.begin(), columns_of);
  return true;
}

// Calls visit on each of some sets of entries, no two of which share an element.
void for_each_cluster(std::span<const Write> writes, auto visit) {
  std::vector<Interval> ranges(writes.size());
  for (uint32_t at = 0; at < writes.size(); ++at)
    ranges[at] = {writes[at].start, writes[at].end, at};
  for_each_stretch(ranges, [&](std::span<Interval> stretch) {
    stretch.size() > 1 && take_columns(writes, stretch) ? for_each_stretch(stretch, visit)
                                                        : visit(stretch);
  });
}

}  // namespace

// Only the first write to an element overwrites it, so all that overwrite can share the first wave.
Waves::Waves(std::span<const Write> writes, Footprint& footprint) : order(writes.size()) {
  std::vector<Write> firsts;  // Of each chain.
  std::vector<Chain> chains(writes.size());
  std::vector<uint32_t> chain_of(writes.size());
  HashIndex index(writes.size());
  firsts.reserve(writes.size());
  for (uint32_t at = 0; at < writes.size(); ++at) {
    const uint64_t hash = hash_step(0, writes[at].start);
    uint32_t& chain = chain_of[at] = index.find(
        hash, [&](uint32_t other) { return place_of(firsts[other]) == place_of(writes[at]); });
    if (chain == HashIndex::absent) {
      index.insert(hash, chain = uint32_t(firsts.size()));
      firsts.push_back(writes[at]);
    }
    ++chains[chain].count;
  }
  chains.resize(firsts.size());
  uint32_t end = 0;
  for (Chain& chain : chains) chain.first = end += chain.count;
  for (auto at = uint32_t(writes.size()); at-- > 0;) order[--chains[chain_of[at]].first] = at;

  if (footprint.are_apart(firsts)) {
    waves.push_back(std::move(chains));
    return;
  }
  std::vector<uintptr_t> busy_until;  // By wave.
  for_each_cluster(firsts, [&](std::span<Interval> cluster) {
    const auto adds = [&](Interval member) { return firsts[member.entry].adds; };
    busy_until.assign(1, std::ranges::all_of(cluster, adds) ? 0 : UINTPTR_MAX);
    std::ranges::sort(cluster, {}, [&](Interval member) {
      return std::pair(firsts[member.entry].start, member.entry);
    });
    for (const Interval& member : cluster) {
      const Write& write = firsts[member.entry];
      size_t wave = 0;
      if (write.adds) {
        while (wave < busy_until.size() && busy_until[wave] > write.start) ++wave;
        busy_until.resize(std::max(busy_until.size(), wave + 1));
        busy_until[wave] = write.end;
      }
      waves.resize(std::max(waves.size(), wave + 1));
      waves[wave].push_back(chains[member.entry]);
    }
  });
}

std::vector<uint32_t> find_collisions(std::span<const Write> writes) {
  std::vector<uint32_t> colliding;
  for_each_cluster(writes, [&](std::span<Interval> cluster) {
    const auto adds = [&](Interval member) { return writes[member.entry].adds; };
    if (cluster.size() == 1 || std::ranges::none_of(cluster, adds)) return;
    for (const Interval& member : cluster) colliding.push_back(member.entry);
  });
  std::ranges::sort(colliding);
  return colliding;
}

}  // namespace plait::cuda
