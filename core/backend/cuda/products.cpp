// Product commands. Small groups share one launch, and each large one goes to cuBLAS.
#include <utility>

#include "backend/cuda/additions.h"
#include "backend/cuda/device.h"
#include "base/error.h"

namespace plait::cuda {
namespace {

// Below this many multiply-adds, gathering rows for cuBLAS should cost more than it gains.
constexpr size_t work_for_blas = 1 << 27;

class ProductLowering {
 public:
  ProductLowering(const Product& command, CudaDevice::Turn& turn)
      : command_(command),
        turn_(turn),
        stream_(turn.stream),
        out_(command.out),
        addend_(command.addend) {}

  void submit() {
    const std::vector<bool> collides = find_collisions(writes());
    std::vector<Part> small;
    Part part{};
    for (const Product::Group& group : command_.groups) {
      part.group = &group;
      if (suits_blas(group) && stream_.blas()) {
        add_large(part);
      } else {
        small.push_back(part);
        for (size_t row = part.row; row < part.row + group.rows; ++row) {
          if (collides[row]) divert(row, turn_.scratch(group.right.columns), group.right.columns);
        }
      }
      const bool outer_products = group.right.layout == Matrix::scattered;
      part.left += outer_products ? group.right.inner : group.rows;
      part.right += outer_products ? group.right.inner : 0;
      part.row += group.rows;
    }
    gathers_.submit(stream_);
    for (auto& call : blas_calls_) stream_.enqueue(std::move(call));
    launch_small(small);
    results_.submit(stream_);
  }

 private:
  // A group, and where its entries start in the command's lists.
  struct Part {
    const Product::Group* group;
    size_t left, right, row;
  };

  static bool suits_blas(const Product::Group& group) {
    const Matrix& right = group.right;
    return group.rows * right.inner * right.columns >= work_for_blas;
  }

  std::vector<Write> writes() const {
    std::vector<Write> all;
    all.reserve(out_.size());
    for (const Product::Group& group : command_.groups) {
      for (size_t left = group.rows; left > 0; --left) {
        const size_t row = all.size();
        all.emplace_back(out_[row], group.right.columns * sizeof(float), addend_[row] == out_[row]);
      }
    }
    return all;
  }

  // Has one row of a product computed at `place`, and added to its destination afterwards.
  void divert(size_t row, float* place, size_t columns) {
    const float* addend = std::exchange(addend_[row], nullptr);
    float* out = std::exchange(out_[row], place);
    results_.add_run(place, {out, addend != out}, columns);
    if (addend && addend != out) results_.add_addend({addend, 0, 1, 0, 1});
  }

  // The rows as one matrix: where they lie, if they follow each other there.
  const float* contiguous(const float* const* rows, size_t count, size_t width) {
    const auto is_gap = [&](const float* row, const float* next) { return next != row + width; };
    if (std::adjacent_find(rows, rows + count, is_gap) == rows + count) return rows[0];
    float* matrix = turn_.scratch(count * width);
    for (size_t row = 0; row < count; ++row)
      gathers_.add_run(rows[row], {matrix + row * width, true}, width);
    return matrix;
  }

  // cuBLAS takes matrices by columns, so it is asked for the transpose, right' * left'.
  void add_large(Part part) {
    const Matrix& right = part.group->right;
    const size_t rows = part.group->rows, inner = right.inner, columns = right.columns;
    const bool outer_products = right.layout == Matrix::scattered;
    const size_t left_width = outer_products ? rows : inner;
    const float* a =
        contiguous(&command_.left[part.left], outer_products ? inner : rows, left_width);
    const float* b =
        outer_products ? contiguous(&command_.right_rows[part.right], inner, columns) : right.data;
    const int a_layout = outer_products ? blas_transposed : blas_plain;
    const int b_layout = right.layout == Matrix::transposed ? blas_transposed : blas_plain;
    const size_t b_stride = outer_products ? columns : right.stride;
    const int arithmetic =
        part.group->precision == Precision::bfloat16 ? blas_in_bfloat16 : blas_in_float32;
    float* result = turn_.scratch(rows * columns);
    for (size_t row = 0; row < rows; ++row) divert(part.row + row, result + row * columns, columns);
    blas_calls_.push_back(
        [=, blas = stream_.blas(), multiply = stream_.context.toolkit.cublasGemmEx_64] {
          const float one = 1, zero = 0;
          const int status = multiply(blas, b_layout, a_layout, columns, rows, inner, &one, b,
                                      blas_floats, b_stride, a, blas_floats, left_width, &zero,
                                      result, blas_floats, columns, arithmetic, blas_any_algorithm);
          if (status != 0) fail(Fault::state, "cuBLAS could not multiply: status ", status);
        });
  }

  void launch_small(const std::vector<Part>& parts) {
    if (parts.empty()) return;
    const auto left = stream_.stage(command_.left), right_rows = stream_.stage(command_.right_rows);
    const auto addend = stream_.stage(addend_);
    const auto out = stream_.stage(out_);
    Launches<ProductItem> launches;
    for (const Part& part : parts) {
      const Matrix& right = part.group->right;
      const size_t rows = part.group->rows;
      const bool transposed = right.layout == Matrix::transposed;
      const size_t tiles =
          (rows + ProductItem::tile_rows - 1) / ProductItem::tile_rows *
          ((right.columns + ProductItem::tile_columns - 1) / ProductItem::tile_columns);
      launches.add(
          {left + part.left, addend + part.row, out + part.row, right.data,
           right.layout == Matrix::scattered ? right_rows + part.right : nullptr,
           transposed ? 1 : right.stride, transposed ? right.stride : 1, u32(rows),
           u32(right.inner), u32(right.columns), part.group->precision == Precision::bfloat16},
          {tiles, 1});
    }
    launches.submit(stream_, stream_.context.kernels.product);
  }

  const Product& command_;
  CudaDevice::Turn& turn_;
  Stream& stream_;
  std::vector<float*> out_;
  std::vector<const float*> addend_;
  Additions gathers_, results_;
  std::vector<std::function<void()>> blas_calls_;
};

}  // namespace

void CudaDevice::submit(const Product& command) {
  Turn turn(*this);
  ProductLowering(command, turn).submit();
}

}  // namespace plait::cuda
