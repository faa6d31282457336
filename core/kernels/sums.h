#pragma once

#include "kernels/simd.h"

namespace plait {
namespace {

void pour(const float* x, Sink sink, size_t count) {
  sweep(count, [=](auto span) { pour_into(sink, span, span.load(x)); });
}

double sum(const float* x, size_t count) {
  return accumulate(count, [=](auto span) { return span.load(x); });
}

// Finite exactly when every element is.
double sum_squares(const float* x, size_t count) {
  double squares = accumulate(count, [=](auto span) { return span.load(x) * span.load(x); });
  if (squares == infinity) {
    squares = 0;
    for (size_t i = 0; i < count; ++i) squares += double(x[i]) * x[i];
  }
  return squares;
}

}  // namespace
}  // namespace plait
