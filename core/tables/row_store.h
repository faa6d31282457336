#pragma once

#include <mutex>
#include <optional>

#include "tables/updates.h"

namespace plait::tables {

// A shard's part of a sparse table. It stores a record for each id: the row's weights, and then
// its rule's state. Records lie in chunks, so that growing copies at most the first, which starts
// small. A record keeps its number until it is erased, and then the next new row takes it. Any
// thread may call any method.
class RowStore {
 public:
  // A new row is uniform in ±`scale`. It depends only on `seed` and its id, so it is the same
  // whichever shard makes it, and whenever. With `max_rows`, `update` and `assign` end by erasing
  // the least recently written rows beyond that many.
  RowStore(std::string_view rule, uint32_t width, uint64_t seed, float scale,
           std::optional<size_t> max_rows);

  size_t size() const;
  size_t bytes() const;
  // The most records that it has held at once.
  size_t peak() const;

  // Takes the memory for this many new rows.
  void reserve(size_t count);
  // Makes the records that are missing. With `max_rows`, all of these count as just written.
  void insert(std::span<const int64_t> ids);
  // Stores nothing: an id with no record gets the weights that its new row would have.
  // Gives the number of such ids.
  size_t read(std::span<const int64_t> ids, std::span<float> rows) const;
  // See `update_rows`.
  void update(const Coefficients& coefficients, std::span<const int64_t> ids,
              std::span<const float> gradients);
  // Sets the weights, and leaves the rule's state.
  void assign(std::span<const int64_t> ids, std::span<const float> rows);
  void erase(std::span<const int64_t> ids);

  void contains(std::span<const int64_t> ids, std::span<bool> found) const;
  // Gives the first `ids.size()` ids: with `max_rows` the least recently written, else the oldest.
  void list(std::span<int64_t> ids) const;
  // Copies whole records out. Each must exist.
  void dump(std::span<const int64_t> ids, std::span<float> records) const;
  void load(std::span<const int64_t> ids, std::span<const float> records);

 private:
  static constexpr uint32_t none = IdIndex::absent, erased = none - 1;

  // The records in use form a doubly linked list, from the oldest to the newest. The erased ones
  // form another through `newer`, and have `erased` in `older`.
  struct Entry {
    int64_t id;
    uint32_t older, newer;
  };

  size_t chunk_rows() const { return size_t{1} << chunk_shift_; }
  float* record(size_t number) const {
    return chunks_[number >> chunk_shift_].data() + number % chunk_rows() * record_size_;
  }
  void initial_weights(int64_t id, float* weights) const;
  void make_room(size_t count);
  std::vector<uint32_t> find_or_make(std::span<const int64_t> ids);
  uint32_t make_record(int64_t id);
  void erase_record(uint32_t number);
  void evict();
  void link_as_newest(uint32_t number);
  void unlink(uint32_t number);

  const UpdateKernel rule_;
  const size_t width_, record_size_, chunk_shift_;
  const uint64_t seed_;
  const float scale_;
  const std::optional<size_t> max_rows_;
  mutable std::mutex mutex_;
  IdIndex index_;
  std::vector<Buffer<float>> chunks_;
  Paged<Entry> entries_;
  size_t count_ = 0, capacity_ = 0;
  uint32_t oldest_ = none, newest_ = none, first_erased_ = none;
};

}  // namespace plait::tables
