#include "tables/row_store.h"

#include "base/error.h"

namespace plait::tables {

constexpr size_t chunk_floats = 1 << 17;

RowStore::RowStore(std::string_view rule, uint32_t width, uint64_t seed, float scale)
    : rule_(rule_named(rule)),
      width_(width),
      record_size_(width_ * (1 + rule_.states)),
      chunk_shift_(std::bit_width(chunk_floats / (record_size_ + 1))),
      seed_(seed),
      scale_(scale) {
  if (width == 0) fail(Fault::value, "expected a width of at least 1");
}

size_t RowStore::size() const {
  std::lock_guard lock(mutex_);
  return count_;
}

size_t RowStore::bytes() const {
  std::lock_guard lock(mutex_);
  return count_ * (record_size_ * sizeof(float) + sizeof(int64_t)) + index_.bytes();
}

void RowStore::insert(std::span<const int64_t> ids, std::span<uint32_t> numbers) {
  expect_size(ids.size(), numbers.size());
  std::lock_guard lock(mutex_);
  for (size_t i = 0; i < ids.size(); ++i) {
    if (const size_t later = i + 2 * prefetch_distance; later < ids.size()) {
      index_.prefetch_slot(ids[later]);
    }
    numbers[i] = find_or_make(ids[i]);
  }
}

size_t RowStore::read(std::span<const int64_t> ids, std::span<float> rows) const {
  expect_size(ids.size() * width_, rows.size());
  std::vector<uint32_t> numbers(ids.size());
  std::lock_guard lock(mutex_);
  for (size_t i = 0; i < ids.size(); ++i) {
    if (const size_t later = i + 2 * prefetch_distance; later < ids.size()) {
      index_.prefetch_slot(ids[later]);
    }
    numbers[i] = index_.find(ids[i]);
  }
  for (size_t i = 0; i < ids.size(); ++i) {
    const size_t later = i + prefetch_distance;
    if (later < ids.size() && numbers[later] != IdIndex::absent) {
      prefetch_row(record(numbers[later]), width_);
    }
    if (numbers[i] == IdIndex::absent) {
      initial_weights(ids[i], &rows[i * width_]);
    } else {
      std::copy_n(record(numbers[i]), width_, &rows[i * width_]);
    }
  }
  return std::ranges::count(numbers, IdIndex::absent);
}

void RowStore::update(const Coefficients& coefficients, std::span<const uint32_t> numbers,
                      std::span<const float> gradients) {
  std::lock_guard lock(mutex_);
  update_rows(rule_, coefficients, numbers, gradients, count_, width_,
              [&](size_t number, size_t array) { return record(number) + array * width_; });
}

void RowStore::dump(size_t first, std::span<int64_t> ids, std::span<float> records) const {
  expect_size(ids.size() * record_size_, records.size());
  std::lock_guard lock(mutex_);
  if (first > count_ || ids.size() > count_ - first) {
    fail(Fault::index, "expected records below ", count_, ", got ", ids.size(), " from ", first);
  }
  for (size_t i = 0, number = first; i < ids.size(); ++i, ++number) {
    ids[i] = ids_[number >> chunk_shift_][number % chunk_rows()];
    std::copy_n(record(number), record_size_, &records[i * record_size_]);
  }
}

void RowStore::load(std::span<const int64_t> ids, std::span<const float> records) {
  expect_size(ids.size() * record_size_, records.size());
  std::vector<uint32_t> numbers(ids.size());
  insert(ids, numbers);
  std::lock_guard lock(mutex_);
  for (size_t i = 0; i < ids.size(); ++i) {
    std::copy_n(&records[i * record_size_], record_size_, record(numbers[i]));
  }
}

void RowStore::initial_weights(int64_t id, float* weights) const {
  kernels().uniform(hash_step(hash_step(seed_, id), 0), weights, width_);
  for (float& weight : std::span(weights, width_)) weight = 2 * scale_ * weight - scale_;
}

uint32_t RowStore::find_or_make(int64_t id) {
  index_.reserve(count_ + 1);
  uint32_t& number = index_[id];
  if (number != IdIndex::absent) return number;
  if (count_ == IdIndex::absent) fail(Fault::memory, "expected at most ", count_, " rows");
  if (count_ >> chunk_shift_ == chunks_.size()) {
    ids_.resize(chunks_.size() + 1, std::vector<int64_t>(chunk_rows()));
    chunks_.push_back(default_pool()->allocate(chunk_rows() * record_size_ * sizeof(float)));
  }
  float* weights = record(count_);
  initial_weights(id, weights);
  std::fill(weights + width_, weights + record_size_, 0.0f);
  ids_[count_ >> chunk_shift_][count_ % chunk_rows()] = id;
  return number = uint32_t(count_++);
}

}  // namespace plait::tables
