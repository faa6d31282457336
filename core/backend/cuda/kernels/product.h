// Many small products in one launch. Their rows may lie anywhere, and no two results overlap.
#pragma once

#include "backend/cuda/kernels/bfloat16.h"

namespace plait::cuda {

__forceinline__ float* row_of(RowList rows, u64 row) {
  return rows.stride == RowList::listed ? reinterpret_cast<float* const*>(rows.first)[row]
                                        : reinterpret_cast<float*>(rows.first + row * rows.stride);
}

// One thread's part of a stage of one side of a product: some steps of the inner axis, for `extent`
// rows of the left side or columns of the right. All its loads start before any has to finish.
template <u32 extent>
struct Stage {
  static constexpr u32 depth = 32, size = depth * extent / threads;

  // Calls visit(a slot of `values`, k, i). Neighbouring threads get neighbouring addresses,
  // whichever way the side lies.
  template <class Visit>
  __forceinline__ void each(Visit visit) const {
#pragma unroll
    for (u32 slot = 0; slot < size; ++slot) {
      const u32 at = thread + slot * threads;
      const u32 k = along_inner ? at % depth : at / extent,
                i = along_inner ? at / depth : at % extent;
      if (k < steps && i < count) visit(slot, k, i);
    }
  }

  __forceinline__ void load(RowList side, u32 first_step, u32 first) {
    const float* rows[size];
    each([&](u32 slot, u32 k, u32 i) {
      rows[slot] = row_of(side, along_inner ? first + i : first_step + k);
    });
    each([&](u32 slot, u32 k, u32 i) {
      values[slot] = rows[slot][along_inner ? first_step + k : first + i];
    });
  }

  __forceinline__ void store(float (*to)[extent + 1], bool in_bfloat16) const {
    each([&](u32 slot, u32 k, u32 i) {
      to[k][i] = in_bfloat16 ? nearest_bfloat16(values[slot]) : values[slot];
    });
  }

  u32 thread, steps, count;
  bool along_inner;
  float values[size];
};

inline void store_result(const ProductItem& item, u32 row, u32 column, double total) {
  const float* addend = row_of(item.addend, row);
  row_of(item.out, row)[column] = float(total) + (addend ? addend[column] : 0);
}

// Floats add up within a stage and then within a span, and spans add up as doubles. That keeps a
// long product accurate, and gives the same bits whether or not its spans share a block.
PLAIT_KERNEL(product, Work<ProductItem>) {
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

  const Share share = share_of(given);
  const ProductItem item = given.items[share.item];
  const u32 tiles_across = (item.columns - 1) / tile_columns + 1;
  const u32 tiles = ((item.rows - 1) / tile_rows + 1) * tiles_across;
  const u32 span = share.block / tiles, tile = share.block % tiles;
  const u32 top = tile / tiles_across * tile_rows, start = tile % tiles_across * tile_columns;
  const u32 rows = smaller(item.rows - top, tile_rows),
            columns = smaller(item.columns - start, tile_columns);
  const u64 begin = span * ProductItem::span;
  const u64 end =
      item.partial_results ? smaller<u64>(item.inner, begin + ProductItem::span) : item.inner;
  const auto has_work = [&](u32 thread) {
    return thread / across * side < rows && thread % across < columns;
  };

  each_thread([&](u32 thread) { sums[thread] = {}; });
  for (u64 done = begin; done < end; done += depth) {
    const u32 steps = u32(smaller<u64>(end - done, depth));
    each_thread([&](u32 thread) {
      Stage<tile_rows> a{thread, steps, rows, !item.left_transposed};
      Stage<tile_columns> b{thread, steps, columns, item.right_transposed};
      a.load(item.left, u32(done), top);
      if (item.narrow) {
        const NarrowView view(reinterpret_cast<const void*>(item.right.first), item.inner,
                              item.columns, item.right_transposed);
        b.along_inner = view.transposed;
        b.each([&](u32 slot, u32 k, u32 j) { b.values[slot] = view.at(u32(done) + k, start + j); });
      } else {
        b.load(item.right, u32(done), start);
      }
      a.store(left, item.in_bfloat16), b.store(right, item.in_bfloat16);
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
#pragma unroll
    for (u32 at = 0; at < side * side; ++at) {
      const u32 i = at / side, j = at % side;
      const u32 row = thread / across * side + i, column = thread % across + j * across;
      if (row >= rows || column >= columns) continue;
      const double total = sums[thread].of_spans[i][j];
      if (item.partial_results) {
        const u64 partial_row = u64(span) * item.rows + top + row;
        item.partial_results[partial_row * item.columns + start + column] = float(total);
      } else {
        store_result(item, top + row, start + column, total);
      }
    }
  });
}

PLAIT_KERNEL(product_sums, Work<ProductItem>) {
  const Share share = share_of(given);
  const ProductItem item = given.items[share.item];
  const u32 size = item.rows * item.columns, spans = (item.inner - 1) / ProductItem::span + 1;
  each_element(share.block, size, [&](u32 element) {
    double total = 0;
    for (u64 span = 0; span < spans; ++span) total += item.partial_results[span * size + element];
    store_result(item, element / item.columns, element % item.columns, total);
  });
}

}  // namespace plait::cuda
