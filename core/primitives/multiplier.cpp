#include "primitives/multiplier.h"

#include "base/workers.h"

namespace plait {
namespace {

// Tasks begin at multiples of this, which every panel's width divides.
constexpr size_t column_unit = 64;
// With fewer rows than this, fetching the matrix takes longer than multiplying by it.
constexpr size_t rows_worth_of_fetching = 4;

float* scratch() {
  struct alignas(Pool::alignment) Scratch {
    float floats[product_scratch_floats];
  };
  thread_local const auto mine = std::make_unique_for_overwrite<Scratch>();
  return mine->floats;
}

}  // namespace

Multiplier& Multiplier::start() {
  thread_local Multiplier mine;
  mine.clear();
  return mine;
}

void Multiplier::clear() {
  left_.clear();
  right_.clear();
  addend_.clear();
  out_.clear();
  distinct_rows_ = aligned_rows_ = true;
}

void Multiplier::multiply_rows(Matrix right, const Array* stored) {
  if (left_.empty()) return;
  std::shared_ptr<const Block> packed;
  if (stored && !multiplies_by_dots(right, left_.size())) {
    packed = stored->packed(right, !multiplies_in_place(right, left_.size()));
  }
  if (packed) right = {Matrix::packed, right.inner, right.columns, packed->data<float>(), nullptr};
  run({left_.data(), false, left_.size(), right, out_.data(), addend_.data()});
}

void Multiplier::sum_outer_products(size_t rows, size_t columns, Sink sink) {
  for (size_t row = 0; row < rows; ++row) {
    out_.push_back(sink.data + row * columns);
    addend_.push_back(sink.fresh ? nullptr : out_.back());
  }
  const Matrix right{Matrix::scattered, left_.size(), columns, nullptr, right_.data()};
  run({left_.data(), true, rows, right, out_.data(), addend_.data()});
}

// Each element is summed by one thread in one order, so the split never changes the result.
void Multiplier::run(const Product& product) {
  const size_t rows = product.rows, columns = product.right.columns;
  const size_t work = std::max(rows, rows_worth_of_fetching) * product.right.inner * columns;
  const size_t threads = aligned_rows_ ? threads_for(work) : 1;
  if (threads == 1) {
    kernels().multiply(product, {0, rows, 0, columns}, scratch());
  } else {
    const size_t units = (columns + column_unit - 1) / column_unit;
    const size_t across = std::min(units, units >= 8 * threads ? 4 * threads : threads);
    const size_t down = distinct_rows_ ? std::min(rows, (threads + across - 1) / across) : 1;
    run_tasks(across * down, threads, [&](size_t task) {
      const size_t row = task / across, column = task % across;
      const auto edge = [&](size_t part) {
        return std::min(columns, units * part / across * column_unit);
      };
      const Window window{rows * row / down, rows * (row + 1) / down, edge(column),
                          edge(column + 1)};
      kernels().multiply(product, window, scratch());
    });
  }
  clear();
}

}  // namespace plait
