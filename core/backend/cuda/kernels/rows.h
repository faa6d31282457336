// Softmax and its relatives, and standardizing, with a block for each row.
#pragma once

#include "backend/cuda/kernels/block.h"

namespace plait::cuda {

template <class Visit>
void each_column(u32 width, Visit visit) {
  each_thread([&](u32 thread) {
    for (u64 at = thread; at < width; at += threads) visit(u32(at));
  });
}

inline void standardize_row(const RowItem& item, u64 row) {
  const u32 width = item.width;
  const float* x = item.x + row * width;
  const double mean = sum_of(width, [&](u32 at) { return x[at]; }) / width;
  const double squares = sum_of(width, [&](u32 at) { return (x[at] - mean) * (x[at] - mean); });
  const float scale = float(1 / sqrt(squares / width + *static_cast<const float*>(item.extra)));
  each_column(width, [&](u32 at) {
    item.y[row * width + at] = float(x[at] - mean) * scale;
    if (at == 0) item.saved[row * RowItem::saved_per_row] = scale;
  });
}

inline i64 label_of(const RowItem& item, u64 row, Complaint* complaint) {
  return checked_index(item.extra, item.extra_repeated ? 0 : u32(row), item.width, false,
                       complaint);
}

// How far a score comes within the margin of the label's. NaN passes through.
inline float hinge_excess(const RowItem& item, const float* x, i64 label, u32 at) {
  const float excess = label < 0 || at == label ? 0 : x[at] - x[label] + *item.margin;
  return excess < 0 ? 0 : excess;
}

inline void hinge_row(const RowItem& item, u64 row, Complaint* complaint) {
  const float* x = item.x + row * item.width;
  const i64 label = label_of(item, row, complaint);
  const double total = sum_of(item.width, [&](u32 at) { return hinge_excess(item, x, label, at); });
  each_column(1, [&](u32) { item.y[row] = float(total); });
}

PLAIT_KERNEL(normalize, Work<RowItem>) {
  const Task task = given.tasks[block_number()];
  const RowItem item = given.items[task.item];
  const u64 row = task.first;
  if (item.kind == RowItem::standardize) return standardize_row(item, row);
  if (item.kind == RowItem::hinge) return hinge_row(item, row, given.complaint);
  const u32 width = item.width;
  const float* x = item.x + row * width;
  const float largest = fold(
      width, -infinity(), [&](u32 at) { return x[at]; },
      [](float a, float b) { return fmaxf(a, b); });
  // A row that is wholly masked with minus infinity is not shifted.
  const float shift = largest == -infinity() ? 0 : largest;
  const double total = sum_of(width, [&](u32 at) { return expf(x[at] - shift); });
  if (item.kind == RowItem::softmax) {
    const float scale = float(1 / total);
    return each_column(width,
                       [&](u32 at) { item.y[row * width + at] = expf(x[at] - shift) * scale; });
  }
  const float log_sum = float(log(total));
  each_thread([&](u32 thread) {
    if (thread > 0) return;
    item.saved[row * RowItem::saved_per_row] = shift;
    item.saved[row * RowItem::saved_per_row + 1] = log_sum;
    if (item.kind == RowItem::logsumexp) {
      item.y[row] = shift == infinity() ? shift : shift + log_sum;
    } else if (item.kind == RowItem::cross_entropy) {
      const i64 label = label_of(item, row, given.complaint);
      const float gap = label < 0 ? 0 : shift - x[label];
      item.y[row] = gap == infinity() ? gap : gap + log_sum;
    }
  });
  if (item.kind != RowItem::log_softmax) return;
  each_column(width, [&](u32 at) { item.y[row * width + at] = (x[at] - shift) - log_sum; });
}

inline void row_gradient(const RowItem& item, u64 row, Complaint* complaint) {
  const u32 width = item.width;
  const float *x = item.x + row * width, *saved = item.saved + row * RowItem::saved_per_row;
  const auto store = [&](auto gradient) {
    each_column(width, [&](u32 at) {
      float& to = item.dx[row * width + at];
      to = item.overwrite ? gradient(at) : to + gradient(at);
    });
  };
  if (item.kind == RowItem::hinge) {
    const i64 label = label_of(item, row, complaint);
    const auto within = [&](u32 at) { return float(hinge_excess(item, x, label, at) > 0); };
    const float count = float(sum_of(width, within));
    return store([&](u32 at) { return item.dy[row] * (at == label ? -count : within(at)); });
  }
  // A wholly masked row gives zeros, and not NaN.
  const auto softmax = [&](u32 at) {
    return saved[1] == -infinity() ? 0 : expf(-saved[1]) * expf(x[at] - saved[0]);
  };
  if (item.kind == RowItem::logsumexp || item.kind == RowItem::cross_entropy) {
    const i64 label = item.kind == RowItem::cross_entropy ? label_of(item, row, complaint) : -1;
    return store([&](u32 at) { return item.dy[row] * (softmax(at) - float(at == label)); });
  }
  const float *y = item.y + row * width, *dy = item.dy + row * width;
  const double total = sum_of(width, [&](u32 at) { return dy[at]; });
  if (item.kind == RowItem::log_softmax) {
    return store([&](u32 at) { return dy[at] - float(total) * softmax(at); });
  }
  const double along_y = sum_of(width, [&](u32 at) { return y[at] * dy[at]; });
  if (item.kind == RowItem::softmax) {
    return store([&](u32 at) { return y[at] * (dy[at] - float(along_y)); });
  }
  const float mean = float(total / width), slope = float(along_y / width);
  store([&](u32 at) { return saved[0] * ((dy[at] - mean) - y[at] * slope); });
}

PLAIT_KERNEL(normalize_backward, Work<RowItem>) {
  const Task task = given.tasks[block_number()];
  for (u32 number = task.item; number < task.item + task.count; ++number) {
    row_gradient(given.items[number], task.first, given.complaint);
  }
}

}  // namespace plait::cuda
