// Softmax and its relatives, the hinge loss, and the layer norms, along rows.
#pragma once

#include "backend/cpu/kernels/sums.h"
#include "backend/cpu/kernels/transcendental.h"

namespace plait {
namespace {

// The largest lane, or zero if every lane is masked with minus infinity.
PLAIT_INLINE float shift_for(Vec most) {
  const float largest = largest_lane(most);
  return largest == -infinity ? 0 : largest;
}

float softmax_shift(const float* x, size_t width) {
  Vec most = splat(-infinity);
  for_each_vector(
      width, [&](auto vector) { most = larger(vector.or_else(vector.load(x), -infinity), most); });
  return shift_for(most);
}

// A row's logsumexp, in two parts. Adding them would round the second away if scores are large.
struct LogSumExp {
  float shift, log_sum;

  static LogSumExp of(const float* x, size_t width) {
    const float shift = softmax_shift(x, width);
    const auto term = [=](auto vector) {
      __builtin_prefetch(x + width + vector.at, 0, 2);  // The next row usually follows.
      return exp_bounded(vector.load(x) - shift);
    };
    return {shift, float(__builtin_log(sum_of(width, term)))};
  }

  float total() const { return shift == infinity ? shift : shift + log_sum; }

  // Gives the vectors of scale * softmax(x). A wholly masked row has zeros, and not NaN.
  PLAIT_INLINE auto scaled_softmax(const float* x, float scale) const {
    const float by = shift, weight = log_sum == -infinity ? 0 : scale * __builtin_expf(-log_sum);
    return [=](auto vector) { return weight * exp_bounded(vector.load(x) - by); };
  }
};

// A short row is one long chain of steps that each wait for the last. So softmax and the norms do
// each step for several rows, which the processor then overlaps.
constexpr size_t most_rows_together = 8;

void softmax(const float* x, float* y, size_t rows, size_t width) {
  float shifts[most_rows_together], scales[most_rows_together];
  for (size_t i = 0; i < rows; ++i) shifts[i] = softmax_shift(x + i * width, width);
  for (size_t i = 0; i < rows; ++i) {
    const auto term = [x = x + i * width, y = y + i * width, shift = shifts[i]](auto vector) {
      const Vec power = exp_bounded(vector.load(x) - shift);
      vector.store(y, power);
      return power;
    };
    scales[i] = float(1 / sum_of(width, term));
  }
  for (size_t i = 0; i < rows; ++i, y += width) {
    for_each_vector(
        width, [y, scale = scales[i]](auto vector) { vector.store(y, vector.load(y) * scale); });
  }
}

// One row of a layer norm, before its gain and bias.
struct Standardized {
  // The mean is taken twice, because a large common offset would swallow the digits of the first.
  struct Statistics {
    float scale, rough_mean, rest_of_mean;
  };
  static_assert(sizeof(Statistics) == Normalize::saved_per_row * sizeof(float));

  static Statistics* saved(const Normalize::Item& item) {
    return reinterpret_cast<Statistics*>(item.saved);
  }
  PLAIT_INLINE Standardized(const Normalize::Item& item, size_t row)
      : x(item.x + row * item.width), of_row(saved(item)[row]) {}

  PLAIT_INLINE Vec centred(auto vector) const {
    return (vector.load(x) - of_row.rough_mean) - of_row.rest_of_mean;
  }
  PLAIT_INLINE Vec operator()(auto vector) const { return centred(vector) * of_row.scale; }

  const float* x;
  Statistics of_row;
};

void layer_norm(const Normalize::Item& item, bool centres, size_t first, size_t end) {
  const size_t width = item.width;
  Standardized::Statistics* saved = Standardized::saved(item);
  for (size_t row = first; row < end; ++row) {
    saved[row] = {1, centres ? float(sum(item.x + row * width, width) / double(width)) : 0, 0};
  }
  for (size_t row = first; centres && row < end; ++row) {
    saved[row].rest_of_mean = float(sum_of(width, Standardized(item, row)) / double(width));
  }
  for (size_t row = first; row < end; ++row) {
    const Standardized x(item, row);
    double squares =
        sum_of(width, [=](auto vector) { return x.centred(vector) * x.centred(vector); });
    if (squares == infinity) {  // `sum_squares` is slower, but cannot overflow.
      float* y = item.y + row * width;
      for_each_vector(width, [=](auto vector) { vector.store(y, x.centred(vector)); });
      squares = sum_squares(y, width);
    }
    const float epsilon = *reinterpret_cast<const float*>(item.extra);
    saved[row].scale = float(1 / __builtin_sqrt(squares / double(width) + epsilon));
  }
  const float *gain = item.gain, *bias = item.bias;
  for (size_t row = first; row < end; ++row) {
    for_each_vector(width, [=, x = Standardized(item, row), y = item.y + row * width](auto vector) {
      vector.store(y, x(vector) * vector.load(gain) + (bias ? vector.load(bias) : Vec{}));
    });
  }
}

void write_gain_term(const Normalize::Item& item, size_t first) {
  const size_t width = item.width, end = min(item.rows, first + Normalize::rows_per_gain_term);
  float* term = item.gain_terms + first / Normalize::rows_per_gain_term * width;
  for (size_t row = first; row < end; ++row) {
    for_each_vector(width,
                    [=, x = Standardized(item, row), dy = item.dy + row * width](auto vector) {
                      store_or_add({term, row == first}, vector, vector.load(dy) * x(vector));
                    });
  }
}

void layer_norm_backward(const Normalize::Item& item, bool centres, size_t row) {
  if (item.gain_terms && row % Normalize::rows_per_gain_term == 0) write_gain_term(item, row);
  if (!item.dx.data) return;
  const size_t width = item.width;
  const Standardized x(item, row);
  const auto flow = [dy = item.dy + row * width, gain = item.gain](auto vector) {
    return vector.load(dy) * vector.load(gain);
  };
  const float mean = centres ? float(sum_of(width, flow) / double(width)) : 0;
  const auto slope =
      float(sum_of(width, [=](auto vector) { return flow(vector) * x(vector); }) / double(width));
  const Destination dx{item.dx.data + row * width, item.dx.overwrite};
  for_each_vector(width, [=](auto vector) {
    store_or_add(dx, vector, x.of_row.scale * ((flow(vector) - mean) - x(vector) * slope));
  });
}

PLAIT_INLINE double dot(const float* a, const float* b, size_t width) {
  return sum_of(width, [=](auto vector) { return vector.load(a) * vector.load(b); });
}

PLAIT_INLINE int64_t label_of(const Normalize::Item& item, size_t row) {
  return reinterpret_cast<const int64_t*>(item.extra)[item.extra_repeated ? 0 : row];
}

// For the kinds that come from a logsumexp.
PLAIT_INLINE void store_result(Normalize::Kind kind, const Normalize::Item& item, size_t row,
                               LogSumExp all) {
  using enum Normalize::Kind;
  const size_t width = item.width;
  const float* x = item.x + row * width;
  float* saved = item.saved + row * Normalize::saved_per_row;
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

// Softmax or a relative, for a few rows that each fit one vector and so need no loops.
void normalize_short_rows(Normalize::Kind kind, const Normalize::Item& item, size_t first,
                          size_t rows) {
  const AnyVector vector{item.width};
  const float* x = item.x + first * item.width;
  float shifts[most_rows_together];
  Vec powers[most_rows_together];
  double totals[most_rows_together];
  for (size_t i = 0; i < rows; ++i) {
    powers[i] = vector.or_else(vector.load(x + i * item.width), -infinity);
    shifts[i] = shift_for(larger(powers[i], splat(-infinity)));
  }
  for (size_t i = 0; i < rows; ++i) powers[i] = exp_bounded(powers[i] - shifts[i]);
  for (size_t i = 0; i < rows; ++i) totals[i] = total_in_doubles(widened(fold(powers[i])));
  for (size_t i = 0; i < rows; ++i) {
    if (kind == Normalize::Kind::softmax) {
      vector.store(item.y + (first + i) * item.width, powers[i] * float(1 / totals[i]));
    } else {
      store_result(kind, item, first + i, {shifts[i], float(__builtin_log(totals[i]))});
    }
  }
}

void normalize_backward(Normalize::Kind kind, const Normalize::Item& item, size_t row) {
  using enum Normalize::Kind;
  const size_t width = item.width;
  const float *x = item.x + row * width, *saved = item.saved + row * Normalize::saved_per_row;
  const Destination dx{item.dx.data + row * width, item.dx.overwrite};
  if (kind == logsumexp || kind == cross_entropy) {
    const auto flow = LogSumExp{saved[0], saved[1]}.scaled_softmax(x, item.dy[row]);
    for_each_vector(width, [=](auto vector) { store_or_add(dx, vector, flow(vector)); });
    if (kind == cross_entropy) dx.data[label_of(item, row)] -= item.dy[row];
    return;
  }
  const float *y = item.y + row * width, *dy = item.dy + row * width;
  if (kind == log_softmax) {
    const auto spread = LogSumExp{saved[0], saved[1]}.scaled_softmax(x, float(sum(dy, width)));
    for_each_vector(
        width, [=](auto vector) { store_or_add(dx, vector, vector.load(dy) - spread(vector)); });
  } else {
    const float mean = float(dot(y, dy, width));
    for_each_vector(width, [=](auto vector) {
      store_or_add(dx, vector, vector.load(y) * (vector.load(dy) - mean));
    });
  }
}

void hinge(const Normalize::Item& item, size_t row, bool backward) {
  const size_t width = item.width, label = size_t(label_of(item, row));
  const float *x = item.x + row * width, right = x[label], margin = *item.margin;
  const auto excess = [=](auto vector) {
    const Ints is_label = lane_numbers() + int32_t(vector.at) == int32_t(label);
    return is_label ? Vec{} : larger(Vec{}, vector.load(x) - right + margin);
  };
  if (!backward) {
    item.y[row] = float(sum_of(width, excess));
    return;
  }
  const Destination dx{item.dx.data + row * width, item.dx.overwrite};
  const Vec dy = splat(item.dy[row]);
  const double total = sum_of(width, [=](auto vector) {
    const Vec gradient = excess(vector) > 0 ? dy : Vec{};
    store_or_add(dx, vector, gradient);
    return gradient;
  });
  dx.data[label] -= float(total);
}

void normalize(Normalize::Kind kind, bool backward, const Normalize::Item& item, size_t first_row,
               size_t end_row) {
  using enum Normalize::Kind;
  if (kind == hinge) {
    for (size_t row = first_row; row < end_row; ++row) plait::hinge(item, row, backward);
    return;
  }
  const bool is_norm = kind == layer_norm || kind == rms_norm;
  if (backward) {
    for (size_t row = first_row; row < end_row; ++row) {
      is_norm ? layer_norm_backward(item, kind == layer_norm, row)
              : normalize_backward(kind, item, row);
    }
    return;
  }
  // Long rows would push one another out of the first-level cache.
  const size_t width = item.width, together = width <= 512 ? most_rows_together : 1;
  for (size_t first = first_row; first < end_row; first += together) {
    const size_t rows = min(together, end_row - first);
    if (is_norm) {
      plait::layer_norm(item, kind == layer_norm, first, first + rows);
    } else if (width <= lanes) {
      normalize_short_rows(kind, item, first, rows);
    } else if (kind == softmax) {
      plait::softmax(item.x + first * width, item.y + first * width, rows, width);
    } else {
      for (size_t row = first; row < first + rows; ++row) {
        store_result(kind, item, row, LogSumExp::of(item.x + row * width, width));
      }
    }
  }
}

}  // namespace
}  // namespace plait
