// An old version of a table, kept as its differences from the table.
#pragma once

#include <deque>

#include "base/hash_index.h"
#include "values/array.h"

namespace plait {

// Holds the rows that steps have overwritten since some snapshots opened, until later snapshots got
// a version of their own. Rows that changed after that are in those later versions, so each is
// stored once. The table's lock on its elements guards them all.
class OldRows {
 public:
  explicit OldRows(const Array& table) : scale(table.scale) {}
  ~OldRows();

  // Whether it can hold and give rows of this many elements.
  bool has_width(size_t width) const;
  // Copies those of the table's rows that it lacks.
  void save(const Array& table, std::span<const int64_t> numbers, size_t width);
  // Takes over the rows of the next version, which no snapshot reads any more.
  void absorb_next();
  // Null if the row has not changed.
  const float* find(int64_t number) const;
  // The whole of the old version, with its scale applied.
  std::shared_ptr<Array> restore(const Array& table) const;

  const double scale;
  // The table's last elements, once a step has put its new ones elsewhere.
  std::shared_ptr<Array> replaced_table;
  std::shared_ptr<OldRows> next;

 private:
  struct Row {
    int64_t number;
    const float* values;
  };

  const float* find_own(int64_t number) const;
  void add(Device& device, std::vector<Row> rows, size_t width);

  size_t width_ = 0;
  std::vector<Row> rows_;
  HashIndex index_;
  std::deque<Array> blocks_;
};

}  // namespace plait
