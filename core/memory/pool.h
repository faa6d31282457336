#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <tuple>
#include <vector>

#include "memory/system.h"

namespace plait {

class Block;

// A best-fit buddy allocator, safe on any thread. Its records lie outside the memory it manages.
class Pool : public std::enable_shared_from_this<Pool> {
 public:
  static constexpr size_t alignment = 64;
  static constexpr size_t largest_request = size_t{1} << 46;

  struct Settings {
    size_t min_chunk = 256;
    size_t max_chunk = size_t{64} << 20;
    std::optional<size_t> limit;
    bool free_idle = false;
    std::shared_ptr<SystemAllocator> first = host_memory();
    std::shared_ptr<SystemAllocator> fallback;
  };

  struct Stats {
    size_t used = 0;
    size_t reserved = 0;
    size_t peak = 0;
    size_t fallback = 0;
    size_t largest_free = 0;
    size_t peak_reserved = 0;
    size_t system_allocations = 0;
  };

  // A run of bytes, used or free. A chunk is the pieces from one that starts it to the next.
  struct Piece {
    std::byte* address;
    size_t size;
    size_t tier;
    bool starts_chunk;
    bool used;
    bool huge;
  };

  // The most that was used and reserved during one stretch of `stride` allocations and frees.
  struct Sample {
    size_t used;
    size_t reserved;
  };

  struct Snapshot {
    Stats stats;
    std::vector<Piece> pieces;
    std::vector<Sample> history;
    size_t stride;
  };

  explicit Pool(Settings settings);
  ~Pool();

  Block allocate(size_t bytes);
  // Gives every idle chunk back to the system, and returns their bytes.
  size_t trim();
  Stats stats() const;
  Snapshot snapshot() const;
  const Settings& settings() const { return settings_; }

 private:
  friend class Block;
  struct Record;
  using Records = std::list<Record>;
  using Place = Records::iterator;

  struct Fit {
    mutable std::tuple<size_t, size_t, std::byte*> order;  // Tier, size, address.
    Place place;
    bool operator<(const Fit& other) const { return order < other.order; }
  };
  using Fits = std::set<Fit>;

  struct Record : Piece {
    // A record owns its node of the free set even while it is used, so freeing cannot fail.
    Fits::node_type spare_node;
    Fits::iterator fit;
  };

  std::optional<Place> best_fit(size_t size);
  Place grow(size_t size);
  Place take_chunk(size_t tier, size_t size);
  void make_room(size_t size);
  void release(Place place) noexcept;
  void release_surplus() noexcept;
  template <class Wanted>
  void release_idle(size_t tier, Wanted wanted) noexcept;
  void give_back(Place chunk) noexcept;

  void stock_records();
  Place add_record(Place before, const Piece& piece) noexcept;
  void drop_record(Place place) noexcept;
  void list_free(Place place) noexcept;
  void relist(Place place) noexcept;
  void unlist(Place place) noexcept;
  void note_use() noexcept;
  Stats current_stats() const;
  SystemAllocator& system(size_t tier) const;

  const Settings settings_;
  mutable std::mutex mutex_;
  Records records_;
  Records spare_records_;
  Fits free_;
  Stats stats_;
  std::vector<Sample> history_;
  size_t stride_ = 1;
  size_t events_ = 0;
};

// Owns one allocation, and keeps its pool alive.
class Block {
 public:
  Block() = default;
  Block(Block&& other) noexcept { swap(other); }
  Block& operator=(Block other) noexcept {
    swap(other);
    return *this;
  }
  ~Block() {
    if (pool_) pool_->release(place_);
  }

  template <class T = std::byte>
  T* data() const {
    return reinterpret_cast<T*>(address_);
  }
  size_t size() const { return size_; }

 private:
  friend class Pool;
  Block(std::shared_ptr<Pool> pool, Pool::Place place)
      : pool_(std::move(pool)), place_(place), address_(place->address), size_(place->size) {}

  void swap(Block& other) noexcept {
    std::swap(pool_, other.pool_);
    std::swap(place_, other.place_);
    std::swap(address_, other.address_);
    std::swap(size_, other.size_);
  }

  std::shared_ptr<Pool> pool_;
  Pool::Place place_{};
  std::byte* address_ = nullptr;
  size_t size_ = 0;
};

// Holds parameters, gradients, constants and tapes, and the values of graphs given no other pool.
const std::shared_ptr<Pool>& default_pool();

}  // namespace plait
