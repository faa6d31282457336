// An old version of a table, kept as its differences from the table.
#pragma once

#include <deque>

#include "base/hash_index.h"
#include "values/array.h"

namespace plait {

// Holds the rows that steps have overwritten since some snapshots opened. The table's lock on its
// elements guards it.
class OldRows {
 public:
  explicit OldRows(const Array& table) : scale(table.scale) {}

  // Whether it can hold and give rows of this many elements.
  bool has_width(size_t width) const { return rows_.empty() || width == width_; }
  // Copies those of the table's rows that it lacks. Gives false if it lacked none.
  bool save(const Array& table, std::span<const int64_t> numbers, size_t width);
  // Null if the row has not changed.
  const float* find(int64_t number) const;
  // The whole of the old version, with its scale applied.
  std::shared_ptr<Array> restore(const Array& table) const;

  const double scale;
  // The table's last elements, once a step has put its new ones elsewhere.
  std::shared_ptr<Array> replaced_table;

 private:
  struct Row {
    int64_t number;
    const float* values;
  };

  size_t width_ = 0;
  std::vector<Row> rows_;
  HashIndex index_;
  std::deque<Array> blocks_;
};

}  // namespace plait
