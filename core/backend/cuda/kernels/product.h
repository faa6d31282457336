// Many small products in one launch. Their rows may lie anywhere, and no two results overlap.
#pragma once

#include "backend/cuda/kernels/block.h"

namespace plait::cuda {

// Ties go to even, as on the CPU.
inline float nearest_bfloat16(float x) {
  const u32 bits = u32(__float_as_int(x));
  return x == x ? __int_as_float(int((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000)) : x;
}

PLAIT_KERNEL(product, Work<ProductItem>) {
  constexpr u32 tile_rows = ProductItem::tile_rows, tile_columns = ProductItem::tile_columns;
  // Each thread computes side x side elements, whose columns are `across` apart.
  constexpr u32 depth = 32, side = 4, across = tile_columns / side;
  static_assert(tile_rows * tile_columns == threads * side * side);
  struct Square {
    float at[side][side];
  };
  // The extra column puts neighbouring rows in different banks.
  __shared__ float left[depth][tile_rows + 1], right[depth][tile_columns + 1];
  PerThread<Square> totals, lost;  // What rounding took from the totals, as in Kahan's summation.

  const Task task = given.tasks[block_number()];
  const ProductItem item = given.items[task.item];
  const u32 tiles_across = (item.columns - 1) / tile_columns + 1;
  const u32 top = task.first / tiles_across * tile_rows,
            start = task.first % tiles_across * tile_columns;
  const u32 rows = smaller(item.rows - top, tile_rows),
            columns = smaller(item.columns - start, tile_columns);
  const bool outer_products = item.right_rows != nullptr;
  const auto rounded = [&](float x) { return item.in_bfloat16 ? nearest_bfloat16(x) : x; };
  const auto has_work = [&](u32 thread) {
    return thread / across * side < rows && thread % across < columns;
  };

  each_thread([&](u32 thread) { totals[thread] = lost[thread] = {}; });
  for (u64 done = 0; done < item.inner; done += depth) {
    const u32 count = u32(smaller<u64>(item.inner - done, depth));
    // Neighbouring threads read neighbouring addresses, whichever way a matrix lies.
    each_thread([&](u32 thread) {
      for (u32 at = thread; at < depth * tile_rows; at += threads) {
        const u32 k = outer_products ? at / tile_rows : at % depth;
        const u32 i = outer_products ? at % tile_rows : at / depth;
        if (k >= count || i >= rows) continue;
        left[k][i] =
            rounded(outer_products ? item.left[done + k][top + i] : item.left[top + i][done + k]);
      }
      for (u32 at = thread; at < depth * tile_columns; at += threads) {
        const u32 k = item.column_stride == 1 ? at / tile_columns : at % depth;
        const u32 j = item.column_stride == 1 ? at % tile_columns : at / depth;
        if (k >= count || j >= columns) continue;
        right[k][j] = rounded(
            outer_products
                ? item.right_rows[done + k][start + j]
                : item.right[(done + k) * item.row_stride + (start + j) * item.column_stride]);
      }
    });
    // Sums past the edge of the result are made from stale numbers, and are never stored.
    each_thread([&](u32 thread) {
      if (!has_work(thread)) return;
      Square part{};  // Summing in two stages keeps a long product accurate.
      for (u32 k = 0; k < count; ++k) {
        float b[side];
        for (u32 j = 0; j < side; ++j) b[j] = right[k][thread % across + j * across];
        for (u32 i = 0; i < side; ++i) {
          const float a = left[k][thread / across * side + i];
          for (u32 j = 0; j < side; ++j) part.at[i][j] = fmaf(a, b[j], part.at[i][j]);
        }
      }
      for (u32 i = 0; i < side; ++i) {
        for (u32 j = 0; j < side; ++j) {
          float &total = totals[thread].at[i][j], &error = lost[thread].at[i][j];
          const float term = part.at[i][j] + error, next = total + term;
          error = next - next == 0 ? term - (next - total) : 0;  // Infinity would give NaN.
          total = next;
        }
      }
    });
  }
  each_thread([&](u32 thread) {
    for (u32 i = 0; i < side; ++i) {
      for (u32 j = 0; j < side; ++j) {
        const u32 row = thread / across * side + i, column = thread % across + j * across;
        if (row >= rows || column >= columns) continue;
        const float* addend = item.addend[top + row];
        item.out[top + row][start + column] =
            totals[thread].at[i][j] + (addend ? addend[start + column] : 0);
      }
    }
  });
}

}  // namespace plait::cuda
