#include "tables/row_store.h"

#include "base/error.h"

namespace plait::tables {

constexpr size_t chunk_floats = 1 << 17;

RowStore::RowStore(std::string_view rule, uint32_t width, uint64_t seed, float scale,
                   std::optional<size_t> max_rows)
    : rule_(rule_named(rule)),
      width_(width),
      record_size_(width_ * (1 + rule_.states)),
      chunk_shift_(std::bit_width(chunk_floats / (record_size_ + 1))),
      seed_(seed),
      scale_(scale),
      max_rows_(max_rows) {
  if (width == 0) fail(Fault::value, "expected a width of at least 1");
}

size_t RowStore::size() const {
  std::lock_guard lock(mutex_);
  return count_;
}

size_t RowStore::bytes() const {
  std::lock_guard lock(mutex_);
  return entries_.size() * (record_size_ * sizeof(float) + sizeof(Entry)) + index_.bytes();
}

size_t RowStore::peak() const {
  std::lock_guard lock(mutex_);
  return entries_.size();
}

void RowStore::reserve(size_t count) {
  std::lock_guard lock(mutex_);
  make_room(count);
}

void RowStore::insert(std::span<const int64_t> ids) {
  std::lock_guard lock(mutex_);
  find_or_make(ids);
}

size_t RowStore::read(std::span<const int64_t> ids, std::span<float> rows) const {
  expect_size(ids.size() * width_, rows.size());
  std::lock_guard lock(mutex_);
  const std::vector<uint32_t> numbers = index_.find_all(ids);
  for (size_t i = 0; i < ids.size(); ++i) {
    const size_t later = i + prefetch_distance;
    if (later < ids.size() && numbers[later] != none) prefetch_row(record(numbers[later]), width_);
    if (numbers[i] == none) {
      initial_weights(ids[i], &rows[i * width_]);
    } else {
      std::copy_n(record(numbers[i]), width_, &rows[i * width_]);
    }
  }
  return std::ranges::count(numbers, none);
}

void RowStore::update(const Coefficients& coefficients, std::span<const int64_t> ids,
                      std::span<const float> gradients) {
  std::lock_guard lock(mutex_);
  const std::vector<uint32_t> numbers = find_or_make(ids);
  update_rows(rule_, coefficients, numbers, gradients, entries_.size(), width_,
              [&](size_t number, size_t array) { return record(number) + array * width_; });
  evict();
}

void RowStore::assign(std::span<const int64_t> ids, std::span<const float> rows) {
  expect_size(ids.size() * width_, rows.size());
  std::lock_guard lock(mutex_);
  const std::vector<uint32_t> numbers = find_or_make(ids);
  for (size_t i = 0; i < ids.size(); ++i) {
    std::copy_n(&rows[i * width_], width_, record(numbers[i]));
  }
  evict();
}

void RowStore::erase(std::span<const int64_t> ids) {
  std::lock_guard lock(mutex_);
  for (const int64_t id : ids) {
    if (const uint32_t number = index_.find(id); number != none) erase_record(number);
  }
}

void RowStore::contains(std::span<const int64_t> ids, std::span<bool> found) const {
  expect_size(ids.size(), found.size());
  std::lock_guard lock(mutex_);
  std::ranges::transform(index_.find_all(ids), found.begin(), [](uint32_t n) { return n != none; });
}

void RowStore::list(std::span<int64_t> ids) const {
  std::lock_guard lock(mutex_);
  if (ids.size() > count_) fail(Fault::index, "expected ", ids.size(), " records, got ", count_);
  uint32_t number = oldest_;
  for (int64_t& id : ids) {
    id = entries_[number].id;
    number = entries_[number].newer;
  }
}

void RowStore::dump(std::span<const int64_t> ids, std::span<float> records) const {
  expect_size(ids.size() * record_size_, records.size());
  std::lock_guard lock(mutex_);
  const std::vector<uint32_t> numbers = index_.find_all(ids);
  for (size_t i = 0; i < ids.size(); ++i) {
    if (numbers[i] == none) fail(Fault::index, "expected the id of a record, got ", ids[i]);
    std::copy_n(record(numbers[i]), record_size_, &records[i * record_size_]);
  }
}

void RowStore::load(std::span<const int64_t> ids, std::span<const float> records) {
  expect_size(ids.size() * record_size_, records.size());
  std::lock_guard lock(mutex_);
  const std::vector<uint32_t> numbers = find_or_make(ids);
  for (size_t i = 0; i < ids.size(); ++i) {
    std::copy_n(&records[i * record_size_], record_size_, record(numbers[i]));
  }
}

void RowStore::initial_weights(int64_t id, float* weights) const {
  kernels().uniform(hash_step(hash_step(seed_, id), 0), weights, width_);
  for (float& weight : std::span(weights, width_)) weight = 2 * scale_ * weight - scale_;
}

void RowStore::make_room(size_t count) {
  if (count > erased - count_) fail(Fault::memory, "expected at most ", erased, " rows");
  const size_t total = count_ + count;
  index_.reserve(total);
  if (total > entries_.size()) entries_.reserve_more(total - entries_.size());
  if (capacity_ < std::min(total, chunk_rows())) {
    const size_t rows = std::min(std::bit_ceil(total), chunk_rows());
    Buffer<float> larger(rows * record_size_);
    chunks_.resize(1);
    std::copy_n(chunks_[0].data(), entries_.size() * record_size_, larger.data());
    chunks_[0] = std::move(larger), capacity_ = rows;
  }
  for (; capacity_ < total; capacity_ += chunk_rows()) {
    chunks_.emplace_back(chunk_rows() * record_size_);
  }
}

std::vector<uint32_t> RowStore::find_or_make(std::span<const int64_t> ids) {
  std::vector<uint32_t> numbers = index_.find_all(ids);
  make_room(std::ranges::count(numbers, none));
  for (size_t i = 0; i < ids.size(); ++i) {
    if (numbers[i] == none) {
      uint32_t& number = index_[ids[i]];  // A repeated id has a record by its second turn.
      if (number == none) number = make_record(ids[i]);
      numbers[i] = number;
    }
    if (max_rows_) {
      unlink(numbers[i]);
      link_as_newest(numbers[i]);
    }
  }
  return numbers;
}

uint32_t RowStore::make_record(int64_t id) {
  uint32_t number = first_erased_;
  if (number == none) {
    number = uint32_t(entries_.size());
    entries_.append({});
  } else {
    first_erased_ = entries_[number].newer;
  }
  entries_[number].id = id;
  link_as_newest(number);
  float* weights = record(number);
  initial_weights(id, weights);
  std::fill(weights + width_, weights + record_size_, 0.0f);
  ++count_;
  return number;
}

void RowStore::erase_record(uint32_t number) {
  Entry& entry = entries_[number];
  index_.erase(entry.id);
  unlink(number);
  entry.older = erased;
  entry.newer = std::exchange(first_erased_, number);
  --count_;
}

void RowStore::evict() {
  while (max_rows_ && count_ > *max_rows_) erase_record(oldest_);
}

void RowStore::link_as_newest(uint32_t number) {
  entries_[number].older = newest_;
  entries_[number].newer = none;
  (newest_ == none ? oldest_ : entries_[newest_].newer) = number;
  newest_ = number;
}

void RowStore::unlink(uint32_t number) {
  const Entry& entry = entries_[number];
  (entry.older == none ? oldest_ : entries_[entry.older].newer) = entry.newer;
  (entry.newer == none ? newest_ : entries_[entry.newer].older) = entry.older;
}

}  // namespace plait::tables
