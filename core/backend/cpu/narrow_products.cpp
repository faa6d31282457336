// Products in bfloat16 and int8, and lookups in int8 tables.
#include "backend/cpu/device.h"
#include "backend/cpu/narrow/kernels.h"
#include "base/error.h"
#include "base/workers.h"

namespace plait {
namespace {

// A matrix's narrow copy, which make(block) fills when it is first needed.
std::shared_ptr<const Block> narrow_copy(PackedCopies& cache, const Matrix& matrix, size_t bytes,
                                         auto make) {
  PackedCopies::Packed& copy = cache.narrow_copies[matrix.layout == Matrix::transposed];
  std::unique_lock lock(cache.mutex);
  if (copy.block && copy.inner == matrix.inner) return copy.block;
  const size_t version = cache.version;
  lock.unlock();
  const auto block = std::make_shared<const Block>(default_pool()->allocate(bytes));
  make(*block);
  lock.lock();
  if (version == cache.version) copy = {block, matrix.inner};
  return block;
}

// Each task encodes the rows that it reads, so rows are shared out where there are enough of them.
void share_product(const Gemm& product, Product::Overlap overlap, size_t speedup, auto multiply) {
  constexpr size_t column_unit = 64, least_rows = 48, rows_worth_of_fetching = 4;
  const size_t rows = product.rows, columns = product.right.columns;
  const size_t work = std::max(rows, rows_worth_of_fetching) * product.right.inner * columns;
  const size_t threads = overlap == Product::Overlap::partial ? 1 : threads_for(work / speedup);
  if (threads == 1) return multiply(Window{0, rows, 0, columns});
  const size_t units = (columns + column_unit - 1) / column_unit;
  const size_t down =
      overlap == Product::Overlap::none ? std::clamp<size_t>(rows / least_rows, 1, threads) : 1;
  const size_t across = std::min(units, threads / down);
  run_tasks(across * down, threads, [&](size_t task) {
    const size_t row = task / across, column = task % across;
    const auto edge = [&](size_t part) {
      return std::min(columns, units * part / across * column_unit);
    };
    multiply(Window{rows * row / down, rows * (row + 1) / down, edge(column), edge(column + 1)});
  });
}

void multiply_in_int8(const Gemm& product, const Product::Group& group) {
  const Matrix& right = product.right;
  std::shared_ptr<const Block> transpose;
  if (right.layout == Matrix::transposed) {
    const size_t bytes = Int8Matrix::bytes(right.inner, right.columns);
    transpose = narrow_copy(*group.packed, right, bytes, [&](const Block& block) {
      Int8Matrix(block.data<float>(), right.inner, right.columns)
          .fill_with_transpose_of({right.data, right.columns, right.inner});
    });
  }
  const Int8Matrix matrix(transpose ? transpose->data<float>() : right.data, right.inner,
                          right.columns);
  share_product(product, group.overlap, 2, [&](Window window) {
    int8_kernels().multiply(product, matrix, window, scratch());
  });
}

std::shared_ptr<const Block> bfloat16_copy(PackedCopies& cache, const Matrix& matrix) try {
  if (cache.views > 0 || matrix.inner == 0) return nullptr;
  const size_t panels = (matrix.columns - 1) / Int8Matrix::panel_columns + 1;
  const size_t bytes = panels * bfloat16_panel_words(matrix.inner) * sizeof(uint32_t);
  return narrow_copy(cache, matrix, bytes, [&](const Block& block) {
    bfloat16_kernels().pack(matrix, block.data<uint32_t>());
  });
} catch (const Error&) {
  return nullptr;  // The copy is only for speed.
}

void multiply_in_bfloat16(const Gemm& product, const Product::Group& group) {
  const auto packed = group.packed ? bfloat16_copy(*group.packed, product.right) : nullptr;
  share_product(product, group.overlap, 1, [&](Window window) {
    bfloat16_kernels().multiply(product, packed ? packed->data<uint32_t>() : nullptr, window,
                                scratch());
  });
}

}  // namespace

void multiply_narrow(const Gemm& product, const Product::Group& group) {
  (group.storage == Storage::int8 ? multiply_in_int8 : multiply_in_bfloat16)(product, group);
}

void decode_rows(const Gather::Item& item) {
  const size_t length = item.extents.length, width = item.extents.inner;
  if (item.indices) check_indices({item.indices, item.count}, length, item.wraps);
  const Int8Matrix table(item.whole, length, width);
  for (size_t i = 0; i < item.count; ++i) {
    const int64_t index = item.indices ? item.indices[i] : int64_t(i);
    int8_kernels().decode_row(table, index + (index < 0) * length,
                              reinterpret_cast<float*>(item.picked) + i * width);
  }
}

}  // namespace plait
