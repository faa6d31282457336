// Many small products in one launch. Their rows may lie anywhere. Results overlap only within a
// task.
#pragma once

#include "backend/cuda/kernels/bfloat16.h"

namespace plait::cuda {

__forceinline__ float* row_of(RowList rows, u64 row) {
  return rows.stride == RowList::listed ? reinterpret_cast<float* const*>(rows.first)[row]
                                        : reinterpret_cast<float*>(rows.first + row * rows.stride);
}

// One thread's part of a stage of one side of a product: some steps of the inner axis, for `extent`
// rows of the left side or columns of the right. All its loads start before any has to finish.
//
// Rows and columns are here those that lie in memory, so that neighbouring threads read
// neighbouring addresses, whichever way the side lies. A thread takes part of one column.
template <u32 extent>
struct Stage {
  static constexpr u32 depth = 32, size = depth * extent / threads;

  __forceinline__ Stage(u32 thread, bool along_inner, u32 first_step, u32 steps, u32 first,
                        u32 count)
      : along_inner(along_inner),
        top(along_inner ? first : first_step),
        left(along_inner ? first_step : first),
        first_row(along_inner ? thread / depth : thread / extent),
        column(along_inner ? thread % depth : thread % extent),
        rows(column >= (along_inner ? steps : count) ? 0
             : along_inner                           ? count
                                                     : steps) {}

  // Calls visit(a slot of `bits`, its row).
  template <class Visit>
  __forceinline__ void each(Visit visit) const {
#pragma unroll
    for (u32 slot = 0; slot < size; ++slot) {
      const u32 row = first_row + slot * (along_inner ? threads / depth : threads / extent);
      if (row < rows) visit(slot, row);
    }
  }

  __forceinline__ void load(RowList side) {
    const float* addresses[size];
    each([&](u32 slot, u32 row) { addresses[slot] = row_of(side, top + row); });
    each([&](u32 slot, u32) { bits[slot] = __float_as_int(addresses[slot][left + column]); });
  }
  __forceinline__ void load(const NarrowView& side) {
    each([&](u32 slot, u32 row) { bits[slot] = side.word(top + row, left + column); });
  }

  __forceinline__ void store(float (*to)[extent + 1], bool in_bfloat16, bool narrow) const {
    each([&](u32 slot, u32 row) {
      const float x = narrow ? NarrowView::half(bits[slot], top + row) : __int_as_float(bits[slot]);
      (along_inner ? to[column][row] : to[row][column]) = in_bfloat16 ? nearest_bfloat16(x) : x;
    });
  }

  bool along_inner;
  u32 top, left, first_row, column, rows;
  int bits[size] = {};
};

// Floats add up within a stage and then within a span, and spans add up as doubles. That keeps a
// long product accurate, and gives the same bits whether or not its spans share a block.
__forceinline__ void multiply(const ProductItem item, u32 block) {
  constexpr u32 tile_rows = ProductItem::tile_rows, tile_columns = ProductItem::tile_columns;
  // Each thread computes side x side elements, whose columns are `across` apart.
  constexpr u32 depth = Stage<tile_rows>::depth, side = 4, across = tile_columns / side;
  static_assert(tile_rows * tile_columns == threads * side * side);
  struct Sums {
    float of_span[side][side];
    double of_spans[side][side];
  };
  // The extra column puts neighbouring rows in different banks.
  __shared__ float left[depth][tile_rows + 1], right[depth][tile_columns + 1];
  PerThread<Sums> sums;

  const u32 tiles_across = (item.columns - 1) / tile_columns + 1;
  const u32 tiles = ((item.rows - 1) / tile_rows + 1) * tiles_across;
  const u32 span = block / tiles, tile = block % tiles;
  const u32 top = tile / tiles_across * tile_rows, start = tile % tiles_across * tile_columns;
  const u32 rows = smaller(item.rows - top, tile_rows),
            columns = smaller(item.columns - start, tile_columns);
  const u64 begin = span * ProductItem::span;
  const u64 end =
      item.partial_results ? smaller<u64>(item.inner, begin + ProductItem::span) : item.inner;
  const NarrowView narrow = item.narrow
                                ? NarrowView(reinterpret_cast<const void*>(item.right.first),
                                             item.inner, item.columns, item.right_transposed)
                                : NarrowView();
  const auto has_work = [&](u32 thread) {
    return thread / across * side < rows && thread % across < columns;
  };

  each_thread([&](u32 thread) { sums[thread] = {}; });
  for (u64 done = begin; done < end; done += depth) {
    const u32 steps = u32(smaller<u64>(end - done, depth));
    each_thread([&](u32 thread) {
      Stage<tile_rows> a(thread, !item.left_transposed, u32(done), steps, top, rows);
      Stage<tile_columns> b(thread, item.narrow ? narrow.transposed : item.right_transposed,
                            u32(done), steps, start, columns);
      a.load(item.left);
      item.narrow ? b.load(narrow) : b.load(item.right);
      a.store(left, item.in_bfloat16, false), b.store(right, item.in_bfloat16, item.narrow);
    });
    // Sums past the edge of the result are made from stale numbers, and are never stored.
    each_thread([&](u32 thread) {
      if (!has_work(thread)) return;
      float part[side][side] = {};
      for (u32 k = 0; k < steps; ++k) {
        float b[side];
        for (u32 j = 0; j < side; ++j) b[j] = right[k][thread % across + j * across];
        for (u32 i = 0; i < side; ++i) {
          const float a = left[k][thread / across * side + i];
          for (u32 j = 0; j < side; ++j) part[i][j] = fmaf(a, b[j], part[i][j]);
        }
      }
      const bool span_ends = done + steps == end || (done + steps) % ProductItem::span == 0;
      for (u32 i = 0; i < side; ++i) {
        for (u32 j = 0; j < side; ++j) {
          float& sum = sums[thread].of_span[i][j];
          sum += part[i][j];
          if (span_ends) sums[thread].of_spans[i][j] += sum, sum = 0;
        }
      }
    });
  }
  each_thread([&](u32 thread) {
    const auto each_result = [&](auto visit) {
#pragma unroll
      for (u32 at = 0; at < side * side; ++at) {
        const u32 i = at / side, j = at % side;
        const u32 row = thread / across * side + i, column = thread % across + j * across;
        if (row < rows && column < columns)
          visit(i, j, top + row, start + column, float(sums[thread].of_spans[i][j]));
      }
    };
    if (item.partial_results) {
      return each_result([&](u32, u32, u32 row, u32 column, float total) {
        item.partial_results[(u64(span) * item.rows + row) * item.columns + column] = total;
      });
    }
    // No store comes between the loads, which would then have to wait for each other.
    const float* addend_rows[side] = {};
    float *out_rows[side] = {}, addends[side][side] = {};
    each_result([&](u32 i, u32 j, u32 row, u32, float) {
      if (j == 0) addend_rows[i] = row_of(item.addend, row), out_rows[i] = row_of(item.out, row);
    });
    each_result([&](u32 i, u32 j, u32, u32 column, float) {
      if (addend_rows[i]) addends[i][j] = addend_rows[i][column];
    });
    each_result([&](u32 i, u32 j, u32, u32 column, float total) {
      out_rows[i][column] = total + addends[i][j];
    });
  });
}

PLAIT_KERNEL(product, Work<ProductItem>) {
  const Share share = share_of(given);
  for (u32 at = 0; at < share.count; ++at) multiply(given.items[share.item + at], share.block);
}

PLAIT_KERNEL(product_sums, Work<ProductItem>) {
  const Share share = share_of(given);
  const ProductItem item = given.items[share.item];
  const u32 size = item.rows * item.columns, spans = (item.inner - 1) / ProductItem::span + 1;
  each_element(share.block, size, [&](u32 element) {
    double total = 0;
    for (u64 span = 0; span < spans; ++span) total += item.partial_results[span * size + element];
    const u32 row = element / item.columns, column = element % item.columns;
    const float* addend = row_of(item.addend, row);
    row_of(item.out, row)[column] = float(total) + (addend ? addend[column] : 0);
  });
}

}  // namespace plait::cuda
