#include "memory/pool.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/process.h"
#include "memory/poison.h"

namespace plait {
namespace {

constexpr size_t first_tier = 0;
constexpr size_t fallback_tier = 1;
constexpr size_t history_length = 512;

Pool::Settings checked(Pool::Settings settings) {
  const size_t least = settings.min_chunk, most = settings.max_chunk;
  if (least == 0 || least % Pool::alignment != 0) {
    fail(Fault::value, "[Pool] expected a min_chunk that is a positive multiple of ",
         Pool::alignment, ", the alignment of every block, got ", least);
  }
  if (least > most) {
    fail(Fault::value, "[Pool] expected min_chunk at most max_chunk, got ", least, " and ", most);
  }
  if (most > Pool::largest_request) {
    fail(Fault::value, "[Pool] expected max_chunk at most ", Pool::largest_request, ", got ", most);
  }
  if (settings.limit && *settings.limit < most) {
    fail(Fault::value, "[Pool] expected a limit of at least max_chunk (", most, "), got ",
         *settings.limit, "; lower max_chunk too");
  }
  settings.max_chunk -= most % least;
  return settings;
}

}  // namespace

Pool::Pool(Settings settings) : settings_(checked(std::move(settings))) {
  history_.reserve(history_length);
}

Pool::~Pool() { trim(); }

Block Pool::allocate(size_t bytes) {
  if (bytes > largest_request) {
    fail(Fault::memory, "[Pool] expected a request of at most ", largest_request, " bytes, got ",
         bytes);
  }
  const size_t unit = settings_.min_chunk;
  const size_t size = (std::max<size_t>(bytes, 1) + unit - 1) / unit * unit;
  std::lock_guard lock(mutex_);
  stock_records();
  const std::optional<Place> fit = best_fit(size);
  Place place = fit ? *fit : grow(size);
  if (place->size == size) {
    unlist(place);
  } else {
    const Place rest = place;
    place = add_record(rest, *rest);
    place->size = size;
    rest->address += size, rest->size -= size, rest->starts_chunk = false;
    relist(rest);
  }
  place->used = true;
  stats_.used += size;
  ASAN_UNPOISON_MEMORY_REGION(place->address, size);
  note_use();
  return Block(shared_from_this(), place);
}

std::optional<Pool::Place> Pool::best_fit(size_t size) {
  for (size_t tier : {first_tier, fallback_tier}) {
    const auto fit = free_.lower_bound({{tier, size, nullptr}, {}});
    if (fit == free_.end() || fit->place->tier != tier) continue;
    return fit->place;
  }
  return std::nullopt;
}

Pool::Place Pool::grow(size_t size) {
  const size_t wanted = std::max(size, settings_.max_chunk);
  std::string obstacle;
  for (size_t tier : {first_tier, fallback_tier}) {
    if (tier == fallback_tier && !settings_.fallback) break;
    try {
      if (tier == first_tier) make_room(wanted);
      return take_chunk(tier, wanted);
    } catch (const Error& error) {
      obstacle = error.what();
    }
  }
  const Stats now = current_stats();
  fail(Fault::memory, "[Pool] no room for ", size, " bytes: ", obstacle, " (used ", now.used,
       ", reserved ", now.reserved, ", largest free block ", now.largest_free, ")");
}

// Idle chunks must not keep a huge block out of a pool that has a limit.
void Pool::make_room(size_t size) {
  if (!settings_.limit) return;
  const size_t limit = *settings_.limit;
  const auto too_full = [&] { return stats_.reserved - stats_.fallback + size > limit; };
  if (size <= limit) release_idle(first_tier, too_full);
  if (too_full()) fail(Fault::memory, "the limit is ", limit);
}

Pool::Place Pool::take_chunk(size_t tier, size_t size) {
  std::byte* address = system(tier).allocate(size);
  ASAN_POISON_MEMORY_REGION(address, size);
  ++stats_.system_allocations;
  stats_.reserved += size;
  if (tier == fallback_tier) stats_.fallback += size;
  const Place chunk =
      add_record(records_.end(), {address, size, tier, true, false, size > settings_.max_chunk});
  list_free(chunk);
  return chunk;
}

void Pool::release(Place place) noexcept {
  settings_.first->before_reuse();
  std::lock_guard lock(mutex_);
  stats_.used -= place->size;
  place->used = false;
  ASAN_POISON_MEMORY_REGION(place->address, place->size);
  if (place->huge) {
    give_back(place);
    release_surplus();
    return note_use();
  }
  const Place after = std::next(place);
  const bool joins_after = after != records_.end() && !after->starts_chunk && !after->used;
  const bool joins_before = !place->starts_chunk && !std::prev(place)->used;
  if (joins_before) {
    const Place before = std::prev(place);
    before->size += place->size;
    drop_record(std::exchange(place, before));
  }
  if (joins_after) {
    if (joins_before) unlist(place);
    after->address = place->address, after->size += place->size;
    after->starts_chunk = place->starts_chunk;
    drop_record(std::exchange(place, after));
  }
  joins_before || joins_after ? relist(place) : list_free(place);
  release_surplus();
  note_use();
}

void Pool::release_surplus() noexcept {
  if (!settings_.free_idle) return;
  release_idle(fallback_tier, [] { return true; });
  release_idle(first_tier, [&] {
    return stats_.reserved - stats_.used > 2 * (stats_.used + settings_.max_chunk);
  });
}

template <class Wanted>
void Pool::release_idle(size_t tier, Wanted wanted) noexcept {
  while (wanted()) {
    const auto idle = free_.lower_bound({{tier, settings_.max_chunk, nullptr}, {}});
    if (idle == free_.end() || idle->place->tier != tier) return;
    const Place chunk = idle->place;
    unlist(chunk);
    give_back(chunk);
  }
}

void Pool::give_back(Place chunk) noexcept {
  ASAN_UNPOISON_MEMORY_REGION(chunk->address, chunk->size);
  system(chunk->tier).release(chunk->address, chunk->size);
  stats_.reserved -= chunk->size;
  if (chunk->tier == fallback_tier) stats_.fallback -= chunk->size;
  drop_record(chunk);
}

size_t Pool::trim() {
  std::lock_guard lock(mutex_);
  const size_t before = stats_.reserved;
  for (size_t tier : {first_tier, fallback_tier}) release_idle(tier, [] { return true; });
  spare_records_.clear();
  if (stats_.reserved < before) note_use();
  return before - stats_.reserved;
}

// An allocation needs up to two new records. Making them first means that it cannot fail halfway.
void Pool::stock_records() {
  while (spare_records_.size() < 2) {
    Fits one{Fit{}};
    spare_records_.push_back({{}, one.extract(one.begin()), {}});
  }
}

Pool::Place Pool::add_record(Place before, const Piece& piece) noexcept {
  const Place place = spare_records_.begin();
  records_.splice(before, spare_records_, place);
  static_cast<Piece&>(*place) = piece;
  return place;
}

void Pool::drop_record(Place place) noexcept {
  spare_records_.splice(spare_records_.begin(), records_, place);
}

void Pool::list_free(Place place) noexcept {
  place->spare_node.value() = {{place->tier, place->size, place->address}, place};
  place->fit = free_.insert(std::move(place->spare_node)).position;
}

// A free piece that has grown or shrunk a little mostly keeps its rank, and the tree its shape.
void Pool::relist(Place place) noexcept {
  const Fit changed{{place->tier, place->size, place->address}, place};
  const Fits::iterator fit = place->fit;
  const bool keeps_rank = changed < *fit
                              ? fit == free_.begin() || *std::prev(fit) < changed
                              : std::next(fit) == free_.end() || changed < *std::next(fit);
  if (keeps_rank) {
    fit->order = changed.order;
  } else {
    unlist(place);
    list_free(place);
  }
}

void Pool::unlist(Place place) noexcept { place->spare_node = free_.extract(place->fit); }

// The history covers the pool's whole life in bounded space: when full, it halves its detail.
void Pool::note_use() noexcept {
  stats_.peak = std::max(stats_.peak, stats_.used);
  stats_.peak_reserved = std::max(stats_.peak_reserved, stats_.reserved);
  const auto higher = [](Sample a, Sample b) {
    return Sample{std::max(a.used, b.used), std::max(a.reserved, b.reserved)};
  };
  const Sample now{stats_.used, stats_.reserved};
  if ((events_++ & (stride_ - 1)) != 0) {
    history_.back() = higher(history_.back(), now);
    return;
  }
  if (history_.size() == history_length) {
    for (size_t i = 0; i < history_length / 2; ++i) {
      history_[i] = higher(history_[2 * i], history_[2 * i + 1]);
    }
    history_.resize(history_length / 2);
    stride_ *= 2;
  }
  history_.push_back(now);
}

Pool::Stats Pool::current_stats() const {
  Stats now = stats_;
  for (size_t tier : {first_tier, fallback_tier}) {
    const auto beyond = free_.lower_bound({{tier + 1, 0, nullptr}, {}});
    if (beyond == free_.begin()) continue;
    now.largest_free = std::max(now.largest_free, std::prev(beyond)->place->size);
  }
  return now;
}

Pool::Stats Pool::stats() const {
  std::lock_guard lock(mutex_);
  return current_stats();
}

Pool::Snapshot Pool::snapshot() const {
  std::lock_guard lock(mutex_);
  return {current_stats(), {records_.begin(), records_.end()}, history_, stride_};
}

SystemAllocator& Pool::system(size_t tier) const {
  return tier == first_tier ? *settings_.first : *settings_.fallback;
}

const std::shared_ptr<Pool>& default_pool() {
  struct Default {
    std::shared_ptr<Pool> pool = std::make_shared<Pool>(Pool::Settings{});
  };
  return immortal<Default>().pool;
}

}  // namespace plait
