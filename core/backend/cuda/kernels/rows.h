// Softmax and its relatives, and the layer norms, with a block for each row.
#pragma once

#include "backend/cuda/kernels/block.h"

namespace plait::cuda {

template <class Visit>
void each_column(u32 width, Visit visit) {
  each_thread([&](u32 thread) {
    for (u64 at = thread; at < width; at += threads) visit(u32(at));
  });
}

inline bool is_norm(const RowItem& item) {
  return item.kind == RowItem::layer_norm || item.kind == RowItem::rms_norm;
}

// A row saves its scale, and its mean as the sum of two floats.
inline float standardized(const RowItem& item, u64 row, u32 at) {
  const float* saved = item.saved + row * RowItem::saved_per_row;
  return ((item.x[row * item.width + at] - saved[1]) - saved[2]) * saved[0];
}

inline void norm_row(const RowItem& item, u64 row) {
  const u32 width = item.width;
  const float* x = item.x + row * width;
  const double mean =
      item.kind == RowItem::rms_norm ? 0 : sum_of(width, [&](u32 at) { return x[at]; }) / width;
  const double squares = sum_of(width, [&](u32 at) { return (x[at] - mean) * (x[at] - mean); });
  each_column(1, [&](u32) {
    float* saved = item.saved + row * RowItem::saved_per_row;
    saved[0] = float(1 / sqrt(squares / width + *static_cast<const float*>(item.extra)));
    saved[1] = float(mean), saved[2] = float(mean - float(mean));
  });
  each_column(width, [&](u32 at) {
    const float scaled = standardized(item, row, at) * item.gain[at];
    item.y[row * width + at] = item.bias ? scaled + item.bias[at] : scaled;
  });
}

inline void norm_gradient(const RowItem& item, u64 row) {
  constexpr u32 together = RowItem::rows_per_gain_term;
  const u32 width = item.width;
  if (item.gain_terms && row % together == 0) {
    each_column(width, [&](u32 at) {
      float term = 0;
      for (u64 other = row; other < smaller<u64>(row + together, item.rows); ++other) {
        term += item.dy[other * width + at] * standardized(item, other, at);
      }
      item.gain_terms[row / together * width + at] = term;
    });
  }
  if (!item.dx) return;
  const auto flow = [&](u32 at) { return item.dy[row * width + at] * item.gain[at]; };
  const float mean = item.kind == RowItem::rms_norm ? 0 : float(sum_of(width, flow) / width);
  const float slope =
      float(sum_of(width, [&](u32 at) { return flow(at) * standardized(item, row, at); }) / width);
  each_column(width, [&](u32 at) {
    const float gradient = item.saved[row * RowItem::saved_per_row] *
                           ((flow(at) - mean) - standardized(item, row, at) * slope);
    float& to = item.dx[row * width + at];
    to = item.overwrite ? gradient : to + gradient;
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
  const Share share = share_of(given);
  const RowItem item = given.items[share.item];
  const u64 row = share.block;
  if (is_norm(item)) return norm_row(item, row);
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
  if (is_norm(item)) return norm_gradient(item, row);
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
  if (item.kind == RowItem::log_softmax) {
    const double total = sum_of(width, [&](u32 at) { return dy[at]; });
    return store([&](u32 at) { return dy[at] - float(total) * softmax(at); });
  }
  const double along_y = sum_of(width, [&](u32 at) { return y[at] * dy[at]; });
  store([&](u32 at) { return y[at] * (dy[at] - float(along_y)); });
}

PLAIT_KERNEL(normalize_backward, Work<RowItem>) {
  const Share share = share_of(given);
  for (u32 number = share.item; number < share.item + share.count; ++number) {
    row_gradient(given.items[number], share.block, given.complaint);
  }
}

}  // namespace plait::cuda
