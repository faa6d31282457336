#include "backend/cuda/collisions.h"

#include <algorithm>
#include <numeric>
#include <tuple>

namespace plait::cuda {
namespace {

auto place_of(const Write& write) { return std::tie(write.start, write.end, write.layout); }

// Sorts the entries by address, and calls visit(first, end) on each stretch of `order` whose ranges
// overlap. If nothing adds then nothing collides, whatever the ranges.
void for_each_cluster(std::span<const Write> writes, std::vector<uint32_t>& order, auto visit) {
  const auto count = uint32_t(writes.size());
  order.resize(count);
  std::iota(order.begin(), order.end(), 0);
  const bool any_adds = std::ranges::any_of(writes, &Write::adds);
  if (any_adds)
    std::ranges::stable_sort(order, {}, [&](uint32_t at) { return place_of(writes[at]); });
  for (uint32_t first = 0, next; first < count; first = next) {
    uintptr_t end = writes[order[first]].end;
    for (next = first + 1; any_adds && next < count && writes[order[next]].start < end; ++next) {
      end = std::max(end, writes[order[next]].end);
    }
    visit(first, next);
  }
}

}  // namespace

// Only the first write to an element overwrites it, so all that overwrite can share the first wave.
Waves::Waves(std::span<const Write> writes) {
  std::vector<uintptr_t> busy_until;  // By wave.
  for_each_cluster(writes, order, [&](uint32_t first, uint32_t end) {
    const auto write = [&](uint32_t at) -> const Write& { return writes[order[at]]; };
    busy_until.assign(1, 0);
    for (uint32_t at = first; at < end; ++at) {
      if (!write(at).adds) busy_until[0] = UINTPTR_MAX;
    }
    for (uint32_t at = first, next; at < end; at = next) {
      for (next = at + 1; next < end && place_of(write(next)) == place_of(write(at));) ++next;
      size_t wave = 0;
      if (write(at).adds) {
        while (wave < busy_until.size() && busy_until[wave] > write(at).start) ++wave;
        busy_until.resize(std::max(busy_until.size(), wave + 1));
        busy_until[wave] = write(at).end;
      }
      waves.resize(std::max(waves.size(), wave + 1));
      waves[wave].push_back({at, next - at});
    }
  });
}

std::vector<bool> find_collisions(std::span<const Write> writes) {
  std::vector<bool> collides(writes.size());
  std::vector<uint32_t> order;
  for_each_cluster(writes, order, [&](uint32_t first, uint32_t end) {
    const std::span cluster(&order[first], end - first);
    if (cluster.size() == 1 ||
        std::ranges::none_of(cluster, [&](uint32_t at) { return writes[at].adds; }))
      return;
    for (uint32_t at : cluster) collides[at] = true;
  });
  return collides;
}

}  // namespace plait::cuda
