// Products with narrow weights or in bfloat16, and lookups in narrow tables.
#include "backend/cpu/device.h"
#include "backend/cpu/narrow/kernels.h"
#include "base/error.h"
#include "base/workers.h"

namespace plait {
namespace {

// A stored float32 matrix as a bfloat16 array, which is made when it is first needed, or null.
std::shared_ptr<const Block> bfloat16_copy(PackedCopies& cache, const Matrix& matrix) try {
  if (cache.views > 0 || matrix.inner == 0) return nullptr;
  PackedCopies::Packed& copy = cache.narrow_copies[matrix.layout == Matrix::transposed];
  std::unique_lock lock(cache.mutex);
  if (copy.block && copy.inner == matrix.inner) return copy.block;
  const size_t version = cache.version;
  lock.unlock();
  constexpr Storage storage = Storage::bfloat16;
  const auto block = std::make_shared<const Block>(
      default_pool()->allocate(NarrowMatrix::bytes(storage, matrix.inner, matrix.columns)));
  narrow_kernels(storage).encode(
      matrix, NarrowMatrix::start(block->data<float>(), storage, matrix.inner, matrix.columns, {}),
      nullptr);
  lock.lock();
  if (version == cache.version) copy = {block, matrix.inner};
  return block;
} catch (const Error&) {
  return nullptr;  // The copy is only for speed.
}

// Each task encodes the rows that it reads, so rows are shared out where there are enough of them.
void share_product(const Gemm& product, Product::Overlap overlap, auto multiply) {
  constexpr size_t column_unit = 64, least_rows = 48, rows_worth_of_fetching = 4;
  const size_t rows = product.rows, columns = product.right.columns;
  const size_t work = std::max(rows, rows_worth_of_fetching) * product.right.inner * columns;
  const size_t threads = overlap == Product::Overlap::partial ? 1 : threads_for(work);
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

// `right` describes a whole narrow array, as it is or transposed.
void multiply_by_array(const Gemm& product, const Matrix& right, Storage storage,
                       Product::Overlap overlap) {
  const bool transposed = right.layout == Matrix::transposed;
  const auto matrix =
      NarrowMatrix::of(right.data, storage, transposed ? right.columns : right.inner,
                       transposed ? right.inner : right.columns);
  const NarrowKernels& kernels = narrow_kernels(storage);
  const auto multiply =
      transposed == matrix.header.transposed ? kernels.multiply : kernels.multiply_by_transpose;
  share_product(product, overlap,
                [&](Window window) { multiply(product, matrix, window, scratch()); });
}

}  // namespace

void multiply_narrow(const Gemm& product, const Product::Group& group) {
  const Matrix& right = product.right;
  if (group.storage != Storage::plain) {
    return multiply_by_array(product, right, group.storage, group.overlap);
  }
  if (const auto copy = group.packed ? bfloat16_copy(*group.packed, right) : nullptr) {
    return multiply_by_array(product,
                             {Matrix::plain, right.inner, right.columns, copy->data<float>()},
                             Storage::bfloat16, group.overlap);
  }
  share_product(product, group.overlap, [&](Window window) {
    narrow_kernels(Storage::bfloat16).multiply_floats(product, window, scratch());
  });
}

void decode_rows(const Gather::Item& item) {
  const size_t length = item.extents.length, width = item.extents.inner;
  if (item.indices) check_indices({item.indices, item.count}, length, item.wraps);
  const auto table = NarrowMatrix::of(item.whole, item.storage, length, width);
  const NarrowKernels& kernels = narrow_kernels(item.storage);
  const auto decode = table.header.transposed ? kernels.decode_column : kernels.decode_row;
  for (size_t i = 0; i < item.count; ++i) {
    const int64_t index = item.indices ? item.indices[i] : int64_t(i);
    decode(table, index + (index < 0) * length, reinterpret_cast<float*>(item.picked) + i * width);
  }
}

}  // namespace plait
