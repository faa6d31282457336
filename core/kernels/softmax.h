#pragma once

#include "kernels/exponential.h"
#include "kernels/sums.h"

namespace plait {
namespace {

// What to subtract before exp: the largest element, or zero if that is infinite.
float softmax_shift(const float* x, size_t count) {
  Vec most = splat(-infinity);
  sweep(count, [&](auto span) { most = larger(span.or_else(span.load(x), -infinity), most); });
  float largest = most[0];
  for (size_t lane = 1; lane < lanes; ++lane) largest = most[lane] > largest ? most[lane] : largest;
  return largest == -infinity ? 0 : largest;
}

float log_of_sum(const float* x, float shift, size_t count) {
  const auto term = [=](auto span) { return exp_bounded(span.load(x) - shift); };
  return __builtin_logf(float(accumulate(count, term)));
}

float logsumexp(const float* x, size_t count) {
  const float shift = softmax_shift(x, count);
  return shift == infinity ? shift : shift + log_of_sum(x, shift, count);
}

void softmax(const float* x, float* y, size_t count) {
  const float shift = softmax_shift(x, count);
  sweep(count, [=](auto span) { span.store(y, exp_bounded(span.load(x) - shift)); });
  const float scale = float(1 / sum(y, count));
  sweep(count, [=](auto span) { span.store(y, span.load(y) * scale); });
}

void log_softmax(const float* x, float* y, size_t count) {
  const float shift = softmax_shift(x, count), log_sum = log_of_sum(x, shift, count);
  sweep(count, [=](auto span) { span.store(y, (span.load(x) - shift) - log_sum); });
}

void softmax_backward(const float* y, const float* dy, Sink dx, size_t count) {
  const float mean =
      float(accumulate(count, [=](auto span) { return span.load(y) * span.load(dy); }));
  sweep(count, [=](auto span) { pour_into(dx, span, span.load(y) * (span.load(dy) - mean)); });
}

void pour_exp(const float* x, float shift, float scale, Sink sink, size_t count) {
  if (shift == -infinity) shift = 0;  // A wholly masked row has no gradient, rather than NaN.
  sweep(count,
        [=](auto span) { pour_into(sink, span, scale * exp_bounded(span.load(x) - shift)); });
}

}  // namespace
}  // namespace plait
