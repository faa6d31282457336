// Product commands: when to keep a matrix packed, and how to share the work among threads.
#include "backend/cpu/device.h"
#include "base/error.h"
#include "base/workers.h"

namespace plait {
namespace {

// With fewer rows than this, fetching the matrix takes longer than multiplying by it.
constexpr size_t rows_worth_of_fetching = 4;
// Weights in training are replaced after every graph, so packing waits for enough demand.
constexpr size_t demand_before_packing = 60;
// Beside so many rows, packing takes no time to speak of, and a copy would only take memory.
constexpr size_t rows_that_hide_packing = 2048;

// Two products that would each have packed the matrix anyway are enough, or three that can do
// without. If its rows begin at cache lines too, a copy saves little and takes room in the cache.
size_t demand_of(const Matrix& matrix, size_t rows) {
  if (rows >= rows_that_hide_packing) return 0;
  if (!multiplies_in_place(matrix, rows)) return demand_before_packing / 2;
  return matrix.stride * sizeof(float) % Pool::alignment ? demand_before_packing / 3 : 1;
}

// The matrix in the kernel's layout, or null until it has been asked for often enough.
std::shared_ptr<const Block> packed_copy(PackedCopies& cache, const Matrix& matrix, size_t rows) {
  if (cache.views > 0) return nullptr;
  PackedCopies::Packed& copy = cache.copies[matrix.layout == Matrix::transposed];
  std::unique_lock lock(cache.mutex);
  if (copy.block) return copy.inner == matrix.inner ? copy.block : nullptr;
  if (copy.demand >= demand_before_packing) return nullptr;
  copy.demand += demand_of(matrix, rows);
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

size_t work_of(size_t rows, const Matrix& right) {
  return std::max(rows, rows_worth_of_fetching) * right.inner * right.columns;
}

// Cuts a product's result into windows, one for each task.
class Windows {
 public:
  Windows(const Gemm& product, Product::Overlap overlap, size_t threads)
      : rows_(product.rows), columns_(product.right.columns) {
    // Each thread reads all of whichever side is not split, so that should be the smaller.
    by_rows_ = overlap == Product::Overlap::none && (rows_ > columns_ || units_ < threads);
    count_ = std::min(by_rows_ ? rows_ : units_, tasks_for(work_of(rows_, product.right), threads));
  }

  size_t size() const { return count_; }
  Window operator[](size_t task) const {
    if (by_rows_) return {rows_ * task / count_, rows_ * (task + 1) / count_, 0, columns_};
    return {0, rows_, edge(task), edge(task + 1)};
  }

 private:
  size_t edge(size_t task) const { return std::min(columns_, units_ * task / count_ * unit_); }

  size_t rows_, columns_;
  // Tasks begin at whole panels, and share no cache line of the result.
  size_t unit_ = std::max(kernels().panel_width, Pool::alignment / sizeof(float));
  size_t units_ = (columns_ + unit_ - 1) / unit_;
  bool by_rows_;
  size_t count_;
};

void multiply(const Gemm& product, Product::Overlap overlap) {
  const size_t threads =
      overlap == Product::Overlap::partial ? 1 : threads_for(work_of(product.rows, product.right));
  if (threads == 1) {
    return kernels().multiply(product, {0, product.rows, 0, product.right.columns}, scratch());
  }
  const Windows windows(product, overlap, threads);
  run_tasks(windows.size(), threads,
            [&](size_t task) { kernels().multiply(product, windows[task], scratch()); });
}

// The rounding of a very long sum would build up, so its pieces are summed apart.
constexpr size_t longest_sum = 1 << 16, piece_length = 1 << 14;

void multiply_in_pieces(const Gemm& product, Product::Overlap overlap) {
  const Matrix& right = product.right;
  const Block sums = default_pool()->allocate(product.rows * right.columns * sizeof(float));
  std::vector<const float*> left(product.rows), no_addends(product.rows);
  std::vector<float*> out(product.rows);
  for (size_t i = 0; i < product.rows; ++i) out[i] = sums.data<float>() + i * right.columns;
  for (size_t first = 0; first < right.inner; first += piece_length) {
    Gemm piece = product;
    piece.right.inner = std::min(piece_length, right.inner - first);
    if (first == 0) {
      multiply(piece, overlap);
      continue;
    }
    if (product.left_transposed) {
      piece.left += first, piece.right.rows += first;
    } else {
      for (size_t i = 0; i < product.rows; ++i) left[i] = product.left[i] + first;
      piece.left = left.data();
      piece.right.data += right.layout == Matrix::transposed ? first : first * right.stride;
    }
    piece.out = out.data(), piece.addend = no_addends.data();
    multiply(piece, Product::Overlap::none);
    for (size_t i = 0; i < product.rows; ++i) {
      kernels().copy_or_add(out[i], {product.out[i]}, right.columns);
    }
  }
}

bool is_long(const Product::Group& group) { return group.right.inner > longest_sum; }

bool is_narrow(const Product::Group& group) {
  return group.storage != Storage::plain || group.precision != Precision::float32;
}

// Calls run(product, group) for each group that has a result.
void for_each_group(const Product& command, auto run) {
  const float* const* left = command.left.data();
  const float* const* right_rows = command.right_rows.data();
  size_t first_row = 0;
  for (const Product::Group& group : command.groups) {
    const bool outer_products = group.right.layout == Matrix::scattered;
    if (group.rows > 0 && group.right.columns > 0) {
      Gemm product{left,        outer_products,          group.rows,
                   group.right, &command.out[first_row], &command.addend[first_row]};
      if (outer_products) product.right.rows = right_rows;
      product.sums_in_any_order = group.sums_in_any_order;
      run(product, group);
    }
    left += outer_products ? group.right.inner : group.rows;
    right_rows += outer_products ? group.right.inner : 0;
    first_row += group.rows;
  }
}

}  // namespace

void CpuDevice::submit(const Product& command) {
  for_each_group(command, [](Gemm& product, const Product::Group& group) {
    if (is_narrow(group)) return multiply_narrow(product, group);
    if (is_long(group) && !multiplies_by_dots(product)) {
      return multiply_in_pieces(product, group.overlap);
    }
    Matrix& right = product.right;
    std::shared_ptr<const Block> packed;
    if (group.packed && !scales_a_row(right) && !multiplies_by_dots(product)) {
      packed = packed_copy(*group.packed, right, group.rows);
    }
    if (packed) right = {Matrix::packed, right.inner, right.columns, packed->data<float>()};
    multiply(product, group.overlap);
  });
}

Ticket CpuDevice::start(const Product& command, Ticket earlier) {
  size_t work = 0;
  for (const Product::Group& group : command.groups) work += work_of(group.rows, group.right);
  // Even a small product queues behind earlier work, rather than wait for it.
  const size_t threads = std::max<size_t>(threads_for(work), has_ended(earlier) ? 1 : 2);
  if (threads == 1 || std::ranges::any_of(command.groups, is_narrow) ||
      std::ranges::any_of(command.groups, is_long)) {
    finish_tasks(earlier);
    return submit(command), 0;
  }
  const auto kept = std::make_shared<const Product>(command);
  Ticket last = earlier;
  try {
    for_each_group(*kept, [&](const Gemm& product, const Product::Group& group) {
      const Windows windows(product, group.overlap, threads);
      last = start_tasks(windows.size(), threads, [kept, product, windows](size_t task) {
        kernels().multiply(product, windows[task], scratch());
      });
    });
  } catch (...) {
    finish_tasks(last);
    throw;
  }
  return last;
}

}  // namespace plait
