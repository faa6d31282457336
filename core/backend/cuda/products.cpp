// Product commands. Small groups share one launch, and each large one goes to cuBLAS.
#include <utility>

#include "backend/cuda/additions.h"
#include "base/error.h"

namespace plait::cuda {
namespace {

// Below this many multiply-adds, gathering rows for cuBLAS should cost more than it gains.
constexpr size_t work_for_blas = 1 << 27;

// How many floats a row lies after the one before it.
i64 gap(const float* const* rows, size_t at) {
  return (intptr_t(rows[at]) - intptr_t(rows[at - 1])) / i64(sizeof(float));
}

// How many of the rows are evenly spaced from the first on, and how far apart.
struct Spacing {
  Spacing(const float* const* rows, size_t most)
      : count(std::min<size_t>(most, 1)), stride(most > 1 ? gap(rows, 1) : 0) {
    while (count < most && gap(rows, count) == stride) ++count;
  }

  size_t count;
  i64 stride;
};

class ProductLowering {
 public:
  ProductLowering(const Product& command, CudaDevice::Turn& turn)
      : command_(command), turn_(turn), stream_(turn.stream), operands_(turn), results_(turn) {}

  void submit() {
    std::vector<Part> parts;
    Part next{};
    for (const Product::Group& group : command_.groups) {
      const bool outer_products = group.right.layout == Matrix::scattered;
      next.group = &group;
      next.is_large =
          group.rows * group.right.inner * group.right.columns >= work_for_blas && stream_.blas();
      if (group.rows > 0 && group.right.columns > 0) {
        next.follows = !parts.empty() && can_follow(parts.back(), next);
        parts.push_back(next);
      }
      next.left += outer_products ? group.right.inner : group.rows;
      next.right += outer_products ? group.right.inner : 0;
      next.row += group.rows;
    }
    place_results(parts);
    operands_.submit();
    decodings_.submit(stream_, stream_.context.kernels.gather);
    for (auto& call : blas_calls_) stream_.enqueue(std::move(call));
    std::erase_if(parts, [](const Part& part) { return part.is_large; });
    launch_small(parts);
    results_.submit();
  }

 private:
  // A group, and where its entries start in the command's lists.
  struct Part {
    const Product::Group* group;
    size_t left, right, row;
    bool is_large;
    bool follows;  // It adds to just the rows of the part before, so the same blocks take both.
  };
  // Rows of a result that are evenly spaced, as their addends are.
  struct Run {
    size_t row;
    u32 rows, columns;
    i64 stride, addend_stride;
  };
  // A matrix for cuBLAS.
  struct Strided {
    const float* data;
    size_t stride;
  };

  bool adds(size_t row) const { return command_.addend[row] == command_.out[row]; }

  static bool is_long(const Part& part) { return part.group->right.inner > 3 * ProductItem::span; }

  bool can_follow(const Part& last, const Part& part) const {
    const size_t rows = part.group->rows;
    const auto out = command_.out.begin();
    return !last.is_large && !part.is_large && !is_long(last) && !is_long(part) &&
           last.group->rows == rows && last.group->right.columns == part.group->right.columns &&
           std::equal(out + part.row, out + part.row + rows, out + last.row) &&
           std::equal(out + part.row, out + part.row + rows, command_.addend.begin() + part.row);
  }

  bool are_apart(std::span<const Part> parts) const {
    Footprint& footprint = stream_.new_footprint();
    for (const Part& part : parts) {
      const size_t bytes = part.group->right.columns * sizeof(float);
      for (size_t row = 0; row < part.group->rows && !part.follows; ++row) {
        if (!footprint.claim(command_.out[part.row + row], bytes)) return false;
      }
    }
    return true;
  }

  // Only a large part has runs. A short one may be mere chance, and its rows collide more simply
  // one by one.
  Run run_at(size_t row, const Part& part) const {
    constexpr size_t least_rows = 8;
    const auto columns = u32(part.group->right.columns);
    const size_t most = part.is_large ? part.row + part.group->rows - row : 1;
    const float* const* out = &command_.out[row];
    const float* const* addend = &command_.addend[row];
    const auto goes_on = [&](size_t at) {
      return gap(out, at) == gap(out, 1) && gap(out, at) >= columns &&
             gap(addend, at) == gap(addend, 1) && !addend[at] == !addend[0] &&
             adds(row + at) == adds(row);
    };
    u32 count = 1;
    while (count < most && goes_on(count)) ++count;
    if (count == 1 || count < std::min(least_rows, part.group->rows))
      return {row, 1, columns, columns, 0};
    return {row, count, columns, gap(out, 1), gap(addend, 1)};
  }

  // Sends the rows that collide to scratch memory, and prepares the calls to cuBLAS.
  void place_results(std::span<const Part> parts) {
    bool any_adds = false;
    for (size_t row = 0; row < command_.out.size(); ++row) any_adds |= adds(row);
    if (std::ranges::none_of(parts, &Part::is_large) && (!any_adds || are_apart(parts))) return;
    std::vector<Run> runs;
    std::vector<Write> writes;
    for (const Part& part : parts) {
      if (part.follows) continue;
      for (size_t row = part.row; row < part.row + part.group->rows; row += runs.back().rows) {
        const Run& run = runs.emplace_back(run_at(row, part));
        writes.push_back(
            Write::of_rows(command_.out[row], run.rows, run.columns, run.stride, adds(row)));
      }
    }
    std::vector<bool> collides(runs.size());
    for (uint32_t at : find_collisions(writes)) collides[at] = true;
    size_t at = 0;
    for (const Part& part : parts) {
      if (part.follows) continue;
      const size_t rows = part.group->rows, columns = part.group->right.columns;
      if (part.is_large && runs[at].rows == rows && !collides[at]) {
        add_large_in_place(part, runs[at++]);
        continue;
      }
      float* whole = part.is_large ? turn_.scratch(rows * columns) : nullptr;
      if (whole) add_large(part, whole, columns, false);
      for (; at < runs.size() && runs[at].row < part.row + rows; ++at) {
        if (whole) {
          bring_back(runs[at], whole + (runs[at].row - part.row) * columns);
        } else if (collides[at]) {
          divert(runs[at]);
        }
      }
    }
  }

  // Takes a run from scratch memory to its destination, once it has been computed.
  void bring_back(const Run& run, const float* place) {
    results_.add_destination(command_.out[run.row], run.rows, run.columns, {run.stride, 1},
                             adds(run.row));
    results_.add_addend({place, run.columns, 1, 0, 1});
    if (const float* addend = command_.addend[run.row]; addend && !adds(run.row))
      results_.add_addend({addend, run.addend_stride, 1, 0, 1});
  }

  void divert(const Run& run) {
    if (diverted_out_.empty()) diverted_out_ = command_.out, diverted_addend_ = command_.addend;
    float* place = turn_.scratch(size_t(run.rows) * run.columns);
    bring_back(run, place);
    for (size_t row = 0; row < run.rows; ++row) {
      diverted_out_[run.row + row] = place + row * run.columns;
      diverted_addend_[run.row + row] = nullptr;
    }
  }

  void copy_rows(const float* from, i64 stride, float* to, size_t rows, size_t width, bool rounds) {
    operands_.add_destination(to, u32(rows), u32(width), {i64(width), 1}, false).in_bfloat16 =
        rounds;
    operands_.add_addend({from, stride, 1, 0, 1});
  }

  // The rows as one matrix: where they lie, if they are evenly spaced there and need no rounding.
  Strided gathered(const float* const* rows, size_t count, size_t width, bool rounds) {
    if (const Spacing all(rows, count); !rounds && all.count == count && all.stride >= i64(width))
      return {rows[0], size_t(all.stride)};
    float* matrix = turn_.scratch(count * width);
    for (size_t row = 0; row < count;) {
      const Spacing run(rows + row, count - row);
      copy_rows(rows[row], run.stride, matrix + row * width, run.count, width, rounds);
      row += run.count;
    }
    return {matrix, width};
  }

  Strided right_side(const Part& part) {
    const Matrix& right = part.group->right;
    const bool transposed = right.layout == Matrix::transposed, rounds = is_rounded(*part.group);
    const auto rows = u32(transposed ? right.columns : right.inner),
               width = u32(transposed ? right.inner : right.columns);
    if (right.layout == Matrix::scattered)
      return gathered(&command_.right_rows[part.right], rows, width, rounds);
    if (!rounds) return {right.data, right.stride};
    float* matrix = turn_.scratch(size_t(rows) * width);
    if (part.group->storage == Storage::plain) {
      copy_rows(right.data, right.stride, matrix, rows, width, true);
    } else {
      decodings_.add({.whole = const_cast<float*>(right.data),
                      .picked = matrix,
                      .count = rows,
                      .extents = {1, rows, width},
                      .narrow = true},
                     blocks_for(size_t(rows) * width, block_span));
    }
    return {matrix, width};
  }

  static bool is_rounded(const Product::Group& group) {
    return group.precision == Precision::bfloat16 || group.storage == Storage::bfloat16;
  }

  void add_large_in_place(const Part& part, const Run& run) {
    float* out = command_.out[run.row];
    const float* addend = command_.addend[run.row];
    if (addend && addend != out) {
      operands_.add_destination(out, run.rows, run.columns, {run.stride, 1}, false);
      operands_.add_addend({addend, run.addend_stride, 1, 0, 1});
    }
    add_large(part, out, run.stride, addend);
  }

  // cuBLAS takes matrices by columns, so it is asked for the transpose, right' * left'. Allowed to
  // round to bfloat16, it may keep more bits, so it is given numbers that are rounded already.
  void add_large(const Part& part, float* result, size_t stride, bool adds) {
    const Matrix& right = part.group->right;
    const size_t rows = part.group->rows, inner = right.inner, columns = right.columns;
    const bool outer_products = right.layout == Matrix::scattered, rounds = is_rounded(*part.group);
    const Strided a = gathered(&command_.left[part.left], outer_products ? inner : rows,
                               outer_products ? rows : inner, rounds);
    const Strided b = right_side(part);
    const int a_layout = outer_products ? blas_transposed : blas_plain;
    const int b_layout = right.layout == Matrix::transposed ? blas_transposed : blas_plain;
    const int arithmetic = rounds ? blas_in_bfloat16 : blas_in_float32;
    blas_calls_.push_back(
        [=, blas = stream_.blas(), multiply = stream_.context.toolkit.cublasGemmEx_64] {
          const float one = 1, kept = adds;
          const int status = multiply(blas, b_layout, a_layout, columns, rows, inner, &one, b.data,
                                      blas_floats, b.stride, a.data, blas_floats, a.stride, &kept,
                                      result, blas_floats, stride, arithmetic, blas_any_algorithm);
          if (status != 0) fail(Fault::state, "cuBLAS could not multiply: status ", status);
        });
  }

  RowList list_of(const float* const* rows, size_t count) {
    const Spacing all(rows, count);
    if (all.count == count) return {count ? u64(rows[0]) : 0, all.stride * sizeof(float)};
    return {u64(stream_.stage(rows, count * sizeof *rows)), RowList::listed};
  }

  static size_t tiles_of(const Product::Group& group) {
    return blocks_for(group.rows, ProductItem::tile_rows) *
           blocks_for(group.right.columns, ProductItem::tile_columns);
  }

  // With too few tiles to keep the card busy, a long inner axis is shared among blocks too.
  void launch_small(std::span<const Part> parts) {
    const auto& out = diverted_out_.empty() ? command_.out : diverted_out_;
    const auto& addend = diverted_out_.empty() ? command_.addend : diverted_addend_;
    size_t tiles = 0;
    for (const Part& part : parts) tiles += part.follows ? 0 : tiles_of(*part.group);
    std::vector<ProductItem> items;
    Tasks tasks;
    Launches<ProductItem> sums;
    for (u32 at = 0; at < parts.size(); ++at) {
      const Part& part = parts[at];
      const Matrix& right = part.group->right;
      const size_t rows = part.group->rows, size = rows * right.columns;
      const size_t spans = blocks_for(right.inner, ProductItem::span);
      const bool outer_products = right.layout == Matrix::scattered;
      const bool splits = is_long(part) && tiles * threads < enough_threads;
      const ProductItem item{
          list_of(command_.left.data() + part.left, outer_products ? right.inner : rows),
          outer_products ? list_of(command_.right_rows.data() + part.right, right.inner)
                         : RowList{u64(right.data), right.stride * sizeof(float)},
          part.follows ? items.back().out : list_of(&addend[part.row], rows),
          part.follows ? items.back().out : list_of(&out[part.row], rows),
          splits ? turn_.scratch(spans * size) : nullptr,
          u32(rows),
          u32(right.inner),
          u32(right.columns),
          outer_products,
          right.layout == Matrix::transposed,
          is_rounded(*part.group),
          part.group->storage == Storage::bfloat16};
      items.push_back(item);
      if (part.follows) continue;
      u32 end = at + 1;
      while (end < parts.size() && parts[end].follows) ++end;
      tasks.add({at, end - at}, tiles_of(*part.group) * (splits ? spans : 1));
      if (splits) sums.add(item, blocks_for(size, block_span));
    }
    if (!items.empty())
      tasks.launch(stream_, stream_.context.kernels.product, stream_.stage(items));
    sums.submit(stream_, stream_.context.kernels.product_sums);
  }

  const Product& command_;
  CudaDevice::Turn& turn_;
  Stream& stream_;
  // The command's lists, if some of their rows have been diverted.
  List<float*> diverted_out_;
  List<const float*> diverted_addend_;
  Additions operands_, results_;  // These come before the products, and after.
  Launches<GatherItem> decodings_;
  std::vector<std::function<void()>> blas_calls_;
};

}  // namespace

void CudaDevice::submit(const Product& command) {
  Turn turn(*this);
  ProductLowering(command, turn).submit();
}

}  // namespace plait::cuda
