#include "values/old_rows.h"

namespace plait {

// One by one, since the chain can be as long as there are open graphs.
OldRows::~OldRows() {
  while (next && next.use_count() == 1) next = std::shared_ptr(std::move(next->next));
}

bool OldRows::has_width(size_t width) const {
  const OldRows* version = this;
  while (version && version->rows_.empty()) version = version->next.get();
  return !version || version->width_ == width;
}

void OldRows::save(const Array& table, std::span<const int64_t> numbers, size_t width) {
  std::vector<Row> rows;
  for (int64_t number : numbers) rows.push_back({number, table.data() + number * width});
  add(table.device, std::move(rows), width);
}

void OldRows::absorb_next() {
  if (!next->rows_.empty()) add(next->blocks_[0].device, next->rows_, next->width_);
  next = std::shared_ptr(next->next);
}

void OldRows::add(Device& device, std::vector<Row> rows, size_t width) {
  std::erase_if(rows, [&](const Row& row) { return find_own(row.number); });
  if (rows.empty() || width == 0) return;
  float* to = blocks_.emplace_back(Type({int64_t(rows.size() * width)}), device).data();
  Copy& copy = new_command<Copy>();
  for (Row& row : rows) {
    copy.add_run(std::exchange(row.values, to), to, width);
    to += width;
  }
  device.submit(copy);
  width_ = width;
  for (const Row& row : rows) {
    rows_.push_back(row);
    index_.insert(hash_step(0, uint64_t(row.number)), uint32_t(rows_.size() - 1));
  }
}

const float* OldRows::find_own(int64_t number) const {
  const uint32_t at = index_.find(hash_step(0, uint64_t(number)),
                                  [&](uint32_t other) { return rows_[other].number == number; });
  return at == HashIndex::absent ? nullptr : rows_[at].values;
}

const float* OldRows::find(int64_t number) const {
  for (const OldRows* version = this; version; version = version->next.get()) {
    if (const float* values = version->find_own(number)) return values;
  }
  return nullptr;
}

std::shared_ptr<Array> OldRows::restore(const Array& table) const {
  const std::shared_ptr<Array> whole = table.copy();
  Copy& copy = new_command<Copy>();
  for (const OldRows* version = this; version; version = version->next.get()) {
    for (const auto& [number, values] : version->rows_) {
      if (values != find(number)) continue;
      copy.add_run(values, whole->data() + number * version->width_, version->width_);
    }
  }
  if (!copy.blocks.empty()) whole->device.submit(copy);
  if (scale != 1) multiply(whole->device, whole->data(), whole->data(), whole->type.size, scale);
  whole->scale = 1;
  return whole;
}

}  // namespace plait
