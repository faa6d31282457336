#pragma once

#include <mutex>

#include "memory/pool.h"
#include "tables/updates.h"

namespace plait::tables {

// A shard's part of a sparse table. It stores a record for each id: the row's weights, and then
// its rule's state. Records are numbered as they are made, and lie in chunks, so that growing never
// copies them. Any thread may call any method.
class RowStore {
 public:
  // A new row is uniform in ±`scale`. It depends only on `seed` and its id, so it is the same
  // whichever shard makes it, and whenever.
  RowStore(std::string_view rule, uint32_t width, uint64_t seed, float scale);

  size_t size() const;
  size_t bytes() const;

  // Makes the records that are missing, and writes the number of each id's record.
  void insert(std::span<const int64_t> ids, std::span<uint32_t> numbers);
  // Stores nothing: an id with no record gets the weights that its new row would have.
  // Gives the number of such ids.
  size_t read(std::span<const int64_t> ids, std::span<float> rows) const;
  // See `update_rows`.
  void update(const Coefficients& coefficients, std::span<const uint32_t> numbers,
              std::span<const float> gradients);

  // Copy whole records out, from number `first` on, and in.
  void dump(size_t first, std::span<int64_t> ids, std::span<float> records) const;
  void load(std::span<const int64_t> ids, std::span<const float> records);

 private:
  size_t chunk_rows() const { return size_t{1} << chunk_shift_; }
  float* record(size_t number) const {
    return chunks_[number >> chunk_shift_].data<float>() + number % chunk_rows() * record_size_;
  }
  void initial_weights(int64_t id, float* weights) const;
  uint32_t find_or_make(int64_t id);

  const UpdateKernel rule_;
  const size_t width_, record_size_, chunk_shift_;
  const uint64_t seed_;
  const float scale_;
  mutable std::mutex mutex_;
  IdIndex index_;
  std::vector<Block> chunks_;
  std::vector<std::vector<int64_t>> ids_;  // Of the records, by chunk.
  size_t count_ = 0;
};

}  // namespace plait::tables
