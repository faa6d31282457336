#include "values/old_rows.h"

namespace plait {

bool OldRows::save(const Array& table, std::span<const int64_t> numbers, size_t width) {
  std::vector<int64_t> lacking;
  std::ranges::copy_if(numbers, std::back_inserter(lacking),
                       [&](int64_t number) { return !find(number); });
  if (lacking.empty() || width == 0) return false;
  float* next = blocks_.emplace_back(Type({int64_t(lacking.size() * width)}), table.device).data();
  Copy& copy = new_command<Copy>();
  for (size_t at = 0; at < lacking.size(); ++at) {
    copy.add_run(table.data() + lacking[at] * width, next + at * width, width);
  }
  table.device.submit(copy);
  width_ = width;
  for (int64_t number : lacking) {
    rows_.push_back({number, std::exchange(next, next + width)});
    index_.insert(hash_step(0, uint64_t(number)), uint32_t(rows_.size() - 1));
  }
  return true;
}

const float* OldRows::find(int64_t number) const {
  const uint32_t at = index_.find(hash_step(0, uint64_t(number)),
                                  [&](uint32_t other) { return rows_[other].number == number; });
  return at == HashIndex::absent ? nullptr : rows_[at].values;
}

std::shared_ptr<Array> OldRows::restore(const Array& table) const {
  const std::shared_ptr<Array> whole = table.copy();
  Copy& copy = new_command<Copy>();
  for (const Row& row : rows_)
    copy.add_run(row.values, whole->data() + row.number * width_, width_);
  if (!rows_.empty()) whole->device.submit(copy);
  if (scale != 1) multiply(whole->device, whole->data(), whole->data(), whole->type.size, scale);
  whole->scale = 1;
  return whole;
}

}  // namespace plait
