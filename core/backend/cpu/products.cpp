// Product commands: when to keep a matrix packed, and how to share the work among threads.
#include "backend/cpu/processor.h"
#include "base/error.h"
#include "base/workers.h"

namespace plait {
namespace {

// With fewer rows than this, fetching the matrix takes longer than multiplying by it.
constexpr size_t rows_worth_of_fetching = 4;
// Weights in training are replaced after every graph, so packing waits for enough demand: two
// products that would each have packed the matrix anyway, or three that can do without.
constexpr size_t demand_before_packing = 6;

// The matrix in the kernel's layout, or null until it has been asked for often enough.
std::shared_ptr<const Block> packed_copy(PackedCopies& cache, const Matrix& matrix, bool needed) {
  if (cache.views > 0) return nullptr;
  PackedCopies::Packed& copy = cache.copies[matrix.layout == Matrix::transposed];
  std::unique_lock lock(cache.mutex);
  if (copy.block) return copy.inner == matrix.inner ? copy.block : nullptr;
  if (copy.demand >= demand_before_packing) return nullptr;
  copy.demand += needed ? 3 : 2;
  if (copy.demand < demand_before_packing) return nullptr;
  const size_t version = cache.version;
  lock.unlock();  // Other threads carry on from the plain elements meanwhile.

  const size_t panel = kernels().panel_width;
  const size_t floats = matrix.inner * ((matrix.columns + panel - 1) / panel * panel);
  std::shared_ptr<const Block> block;
  try {
    block = std::make_shared<Block>(default_pool()->allocate(floats * sizeof(float)));
  } catch (const Error&) {
    return nullptr;  // The copy is only for speed.
  }
  kernels().pack(matrix, block->data<float>());

  lock.lock();
  if (version == cache.version) copy = {block, matrix.inner};
  return block;
}

void multiply(const Gemm& product, Product::Overlap overlap) {
  const size_t rows = product.rows, columns = product.right.columns;
  const size_t work = std::max(rows, rows_worth_of_fetching) * product.right.inner * columns;
  const size_t threads = overlap == Product::Overlap::partial ? 1 : threads_for(work);
  if (threads == 1) return kernels().multiply(product, {0, rows, 0, columns}, scratch());
  // Tasks begin at whole panels, and share no cache line of the result.
  const size_t column_unit = std::max(kernels().panel_width, Pool::alignment / sizeof(float));
  const size_t units = (columns + column_unit - 1) / column_unit;
  // Each thread reads all of whichever side is not split, so that should be the smaller.
  const bool by_rows = overlap == Product::Overlap::none && (rows > columns || units < threads);
  const size_t tasks = tasks_for(work, threads);
  const size_t down = by_rows ? std::min(rows, tasks) : 1,
               across = by_rows ? 1 : std::min(units, tasks);
  run_tasks(across * down, threads, [&](size_t task) {
    const size_t row = task / across, column = task % across;
    const auto edge = [&](size_t part) {
      return std::min(columns, units * part / across * column_unit);
    };
    const Window window{rows * row / down, rows * (row + 1) / down, edge(column), edge(column + 1)};
    kernels().multiply(product, window, scratch());
  });
}

}  // namespace

void Processor::submit(const Product& command) {
  const float* const* left = command.left.data();
  const float* const* right_rows = command.right_rows.data();
  size_t first_row = 0;
  for (const Product::Group& group : command.groups) {
    Matrix right = group.right;
    const bool outer_products = right.layout == Matrix::scattered;
    const bool narrow = group.storage != Storage::plain || group.precision != Precision::float32;
    std::shared_ptr<const Block> packed;
    if (!narrow && group.packed && !multiplies_by_dots(right, group.rows)) {
      packed = packed_copy(*group.packed, right, !multiplies_in_place(right, group.rows));
    }
    if (packed) right = {Matrix::packed, right.inner, right.columns, packed->data<float>()};
    if (outer_products) right.rows = right_rows;
    if (group.rows > 0 && right.columns > 0) {
      const Gemm product{left,  outer_products,          group.rows,
                         right, &command.out[first_row], &command.addend[first_row]};
      narrow ? multiply_narrow(product, group) : multiply(product, group.overlap);
    }
    left += outer_products ? right.inner : group.rows;
    right_rows += outer_products ? right.inner : 0;
    first_row += group.rows;
  }
}

}  // namespace plait
