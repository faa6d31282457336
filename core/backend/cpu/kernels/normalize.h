// Softmax and its relatives, and the standardizing half of a layer norm, one row at a time.
#pragma once

#include "backend/cpu/kernels/sums.h"
#include "backend/cpu/kernels/transcendental.h"

namespace plait {
namespace {

// The largest element, or zero if every element is masked with minus infinity.
float softmax_shift(const float* x, size_t width) {
  Vec most = splat(-infinity);
  for_each_vector(
      width, [&](auto vector) { most = larger(vector.or_else(vector.load(x), -infinity), most); });
  float largest = most[0];
  for (size_t lane = 1; lane < lanes; ++lane) largest = most[lane] > largest ? most[lane] : largest;
  return largest == -infinity ? 0 : largest;
}

// A row's logsumexp, in two parts. Adding them would round the second away if scores are large.
struct LogSumExp {
  float shift, log_sum;

  static LogSumExp of(const float* x, size_t width) {
    const float shift = softmax_shift(x, width);
    const auto term = [=](auto vector) { return exp_bounded(vector.load(x) - shift); };
    return {shift, float(__builtin_log(sum_of(width, term)))};
  }

  float total() const { return shift == infinity ? shift : shift + log_sum; }

  // Writes scale * softmax(x). A wholly masked row gives zeros, and not NaN.
  void scaled_softmax(const float* x, float scale, Destination to, size_t width) const {
    const float by = shift, weight = log_sum == -infinity ? 0 : scale * __builtin_expf(-log_sum);
    for_each_vector(width, [=](auto vector) {
      store_or_add(to, vector, weight * exp_bounded(vector.load(x) - by));
    });
  }
};

void softmax(const float* x, float* y, size_t width) {
  const float shift = softmax_shift(x, width);
  for_each_vector(width,
                  [=](auto vector) { vector.store(y, exp_bounded(vector.load(x) - shift)); });
  const float scale = float(1 / sum(y, width));
  for_each_vector(width, [=](auto vector) { vector.store(y, vector.load(y) * scale); });
}

// Gives the factor that the centred row was multiplied by.
float standardize(const float* x, float* y, float epsilon, size_t width) {
  // The mean is taken twice, because a large common offset would swallow the digits of the first.
  const float rough = float(sum(x, width) / double(width));
  const auto nearly_centred = [=](auto vector) { return vector.load(x) - rough; };
  const float rest = float(sum_of(width, nearly_centred) / double(width));
  for_each_vector(width, [=](auto vector) { vector.store(y, nearly_centred(vector) - rest); });
  const float scale = float(1 / __builtin_sqrt(sum_squares(y, width) / double(width) + epsilon));
  for_each_vector(width, [=](auto vector) { vector.store(y, vector.load(y) * scale); });
  return scale;
}

PLAIT_INLINE double dot(const float* a, const float* b, size_t width) {
  return sum_of(width, [=](auto vector) { return vector.load(a) * vector.load(b); });
}

PLAIT_INLINE int64_t label_of(const Normalize::Item& item, size_t row) {
  return reinterpret_cast<const int64_t*>(item.extra)[item.extra_repeated ? 0 : row];
}

void normalize_forward(Normalize::Kind kind, const Normalize::Item& item, size_t row) {
  using enum Normalize::Kind;
  const size_t width = item.width;
  const float* x = item.x + row * width;
  if (kind == softmax) return plait::softmax(x, item.y + row * width, width);
  float* saved = item.saved + row * Normalize::saved_per_row;
  if (kind == standardize) {
    const float epsilon = *reinterpret_cast<const float*>(item.extra);
    saved[0] = plait::standardize(x, item.y + row * width, epsilon, width);
    return;
  }
  const LogSumExp all = LogSumExp::of(x, width);
  saved[0] = all.shift, saved[1] = all.log_sum;
  if (kind == logsumexp) {
    item.y[row] = all.total();
  } else if (kind == cross_entropy) {
    const float gap = all.shift - x[label_of(item, row)];
    item.y[row] = gap == infinity ? gap : gap + all.log_sum;
  } else {
    for_each_vector(width, [=, y = item.y + row * width](auto vector) {
      vector.store(y, (vector.load(x) - all.shift) - all.log_sum);
    });
  }
}

void normalize_backward(Normalize::Kind kind, const Normalize::Item& item, size_t row) {
  using enum Normalize::Kind;
  const size_t width = item.width;
  const float *x = item.x + row * width, *saved = item.saved + row * Normalize::saved_per_row;
  const Destination dx{item.dx.data + row * width, item.dx.overwrite};
  if (kind == logsumexp || kind == cross_entropy) {
    LogSumExp{saved[0], saved[1]}.scaled_softmax(x, item.dy[row], dx, width);
    if (kind == cross_entropy) dx.data[label_of(item, row)] -= item.dy[row];
    return;
  }
  const float *y = item.y + row * width, *dy = item.dy + row * width;
  if (kind == log_softmax) {
    copy_or_add(dy, dx, width);
    LogSumExp{saved[0], saved[1]}.scaled_softmax(x, -float(sum(dy, width)), {dx.data}, width);
  } else if (kind == softmax) {
    const float mean = float(dot(y, dy, width));
    for_each_vector(width, [=](auto vector) {
      store_or_add(dx, vector, vector.load(y) * (vector.load(dy) - mean));
    });
  } else {
    const float mean = float(sum(dy, width) / double(width)), scale = saved[0];
    const float along_y = float(dot(y, dy, width) / double(width));
    for_each_vector(width, [=](auto vector) {
      store_or_add(dx, vector, scale * ((vector.load(dy) - mean) - vector.load(y) * along_y));
    });
  }
}

void normalize(Normalize::Kind kind, bool backward, const Normalize::Item& item, size_t first_row,
               size_t end_row) {
  for (size_t row = first_row; row < end_row; ++row) {
    backward ? normalize_backward(kind, item, row) : normalize_forward(kind, item, row);
  }
}

}  // namespace
}  // namespace plait
