// How a matrix of floats becomes integer codes. Each lane works down a column of its own.
//
// First the direction of the columns' mean is taken out and kept exactly, as the offsets: in a
// language model's head it meets huge inputs. Then the rows are scaled to one size, and rotated.
// What is left is close to normally distributed, and so one scale serves a whole column.
#pragma once

#include "backend/cpu/narrow/codes.h"

namespace plait {
namespace {

// The nibbles of half an int4 group are nearest to these bytes at this step and this base.
struct Grid {
  PLAIT_INLINE Vec nibbles(Vec bytes, Vec inverse_step) const {
    return rounded(smaller(larger((bytes - base) * inverse_step, Vec{}), splat(15)));
  }

  Vec step, base;
};

// Tries a few grids around the one that just spans the bytes, each shifted by its mean error.
Grid best_grid(const Vec* bytes) {
  constexpr size_t count = run_rows / 2;
  Vec low = bytes[0], high = bytes[0], least_error = splat(infinity);
  for (size_t k = 1; k < count; ++k) low = smaller(bytes[k], low), high = larger(bytes[k], high);
  Grid best{splat(1), Vec{}};
  for (const float change : {-1.f, 0.f, 1.f}) {
    const Vec step = smaller(larger(rounded((high - low) / 15.4f) + change, splat(1)), splat(17));
    const Vec inverse_step = 1 / step;
    for (const float shift : {-1 / 3.f, 0.f, 1 / 3.f}) {
      const Grid grid{step, (low + high) / 2 - (7.5f + shift) * step};
      Vec sum{}, squares{};
      for (size_t k = 0; k < count; ++k) {
        const Vec error = bytes[k] - grid.base - grid.nibbles(bytes[k], inverse_step) * step;
        sum += error, squares += error * error;
      }
      const Vec base = smaller(larger(rounded(grid.base + sum / count), Vec{}), 255 - 15 * step);
      const Vec moved = base - grid.base, error = squares - moved * (2 * sum - count * moved);
      const auto is_better = error < least_error;
      best = {is_better ? step : best.step, is_better ? base : best.base};
      least_error = smaller(error, least_error);
    }
  }
  return best;
}

PLAIT_INLINE Bits low_byte(Vec x) { return Bits(x + rounder) & 0xff; }

PLAIT_INLINE Bits word_of(auto byte) {
  return low_byte(byte(0)) | low_byte(byte(1)) << 8 | low_byte(byte(2)) << 16 |
         low_byte(byte(3)) << 24;
}

void write_int4_group(const Vec* bytes, Panel to) {
  const Grid grids[] = {best_grid(bytes), best_grid(bytes + run_rows / 2)};
  const Vec inverse_steps[] = {1 / grids[0].step, 1 / grids[1].step};
  store_words(to.words,
              word_of([&](size_t i) { return i % 2 ? grids[i / 2].base : grids[i / 2].step; }));
  for (size_t line = 1; line < int4_group_lines; ++line, bytes += 4) {
    store_words(to.address(line, 0), word_of([&](size_t i) {
                  return grids[0].nibbles(bytes[i], inverse_steps[0]) +
                         grids[1].nibbles(bytes[i + run_rows / 2], inverse_steps[1]) * 16;
                }));
  }
}

class Encoder {
  static constexpr size_t sums_per_row = line_words / lanes;

 public:
  Encoder(const Matrix& from, const NarrowMatrix& to, float* room)
      : from_(from),
        to_(to),
        rows_(to.rows),
        padded_rows_(divide_up(rows_, run_rows) * run_rows),
        weights_(reinterpret_cast<Vec*>(room)),
        codes_(weights_ + padded_rows_),
        sums_(codes_),
        inverse_scales_(room + 2 * padded_rows_ * line_words) {}

  size_t encode() {
    find_row_offsets();
    find_scales_and_column_offsets();
    size_t lost = 0;
    for (size_t column = 0; column < to_.columns; column += lanes) lost += write_codes(column);
    return lost;
  }

 private:
  void load_columns(size_t column) {
    const size_t width = min(lanes, to_.columns - column), stride = from_.stride;
    if (from_.layout != Matrix::transposed) {
      for (size_t k = 0; k < rows_; ++k) {
        const float* row = from_.data + k * stride + column;
        __builtin_prefetch(row + min(16, rows_ - 1 - k) * stride);
        weights_[k] = load_or_zeros(row, 0, width);
      }
      return;
    }
    for (size_t top = 0; top < rows_; top += lanes) {
      transpose_part(
          width, rows_ - top,
          [&](size_t j) {
            const float* run = from_.data + (column + j) * stride;
            __builtin_prefetch(run + top + lanes * stride, 0, 2);
            return load_or_zeros(run, top, rows_);
          },
          [&](size_t k, Vec row) { weights_[top + k] = row; });
    }
  }

  // Sums term(row) along each row, after prepare(column) for each vector of columns.
  void sum_along_rows(float* totals, auto prepare, auto term) {
    for (size_t at = 0; at < rows_ * sums_per_row; ++at) sums_[at] = Vec{};
    for (size_t column = 0; column < to_.columns; column += lanes) {
      load_columns(column);
      prepare(column);
      Vec* sums = sums_ + column / lanes % sums_per_row;
      for (size_t k = 0; k < rows_; ++k) sums[k * sums_per_row] += term(k);
    }
    for (size_t k = 0; k < rows_; ++k) {
      totals[k] = total_by_halves(sum_by_halves<sums_per_row>(sums_ + k * sums_per_row));
    }
  }

  // The columns' mean, scaled to a length of one.
  void find_row_offsets() {
    float* mean = to_.row_offsets;
    const float share = 1 / float(to_.columns);
    sum_along_rows(mean, [](size_t) {}, [&](size_t k) { return weights_[k] * share; });
    double squares = 0;
    for (size_t k = 0; k < rows_; ++k) squares += double(mean[k]) * mean[k];
    for (size_t k = 0; k < rows_ && squares > 0; ++k) {
      mean[k] = float(mean[k] / __builtin_sqrt(squares));
    }
  }

  // A row's scale is its root mean square, once the columns have been evened out.
  void find_scales_and_column_offsets() {
    const float* offsets = to_.row_offsets;
    float* scales = to_.row_scales;
    Vec inverse_size;
    sum_along_rows(
        scales,
        [&](size_t column) {
          Vec along{}, size{};
          for (size_t k = 0; k < rows_; ++k) along += weights_[k] * offsets[k];
          for (size_t k = 0; k < rows_; ++k) size += absolute(weights_[k] -= along * offsets[k]);
          FullVector{column}.store(to_.column_offsets, along);
          inverse_size = by_lane(size, inverse_of);
        },
        [&](size_t k) { return (weights_[k] * inverse_size) * (weights_[k] * inverse_size); });
    float largest = 0;
    for (size_t k = 0; k < rows_; ++k) largest = scales[k] > largest ? scales[k] : largest;
    for (size_t k = 0; k < rows_; ++k) {
      // With scrambled signs, an input that is all alike does not rotate into one outlier.
      const auto hash = uint32_t(k) * 0x9e3779b1u;
      const float sign = (hash ^ hash >> 15) * 0x85ebca6bu >> 31 ? -1 : 1;
      const float scale = sign * __builtin_sqrtf(scales[k] * inverse_of(largest));
      // A rotation makes things eight times as large.
      const bool rotates = (k | (run_rows - 1)) < rows_;
      scales[k] = rotates ? scale / 8 : scale;
      inverse_scales_[k] = inverse_of(rotates ? scale * 8 : scale);
    }
  }

  // Gives the number of weights that are below half a step.
  size_t write_codes(size_t column) {
    load_columns(column);
    const Vec along = FullVector{column}.load(to_.column_offsets);
    for (size_t k = 0; k < rows_; ++k) {
      codes_[k] = (weights_[k] - along * to_.row_offsets[k]) * inverse_scales_[k];
    }
    for (size_t k = 0; k + run_rows <= rows_; k += run_rows) rotate_vectors<run_rows>(codes_ + k);
    Vec largest{};
    for (size_t k = 0; k < rows_; ++k) largest = larger(absolute(codes_[k]), largest);
    const Vec step = largest / largest_code, inverse = by_lane(step, inverse_of);
    FullVector{column}.store(to_.column_scales, step);

    Ints lost{};
    for (size_t k = 0; k < rows_; ++k) {
      const float half = (k | (run_rows - 1)) < rows_ ? 4 : 0.5f;
      const Vec size = absolute(weights_[k]);
      lost -= (size > 0) & (size < step * (half * __builtin_fabsf(to_.row_scales[k])));
      codes_[k] = codes_[k] * inverse + 128;
    }
    for (size_t k = rows_; k < padded_rows_; ++k) codes_[k] = codes_[k % rows_];
    const Panel panel = panel_at(to_, 0, column);
    if (to_.storage == Storage::int4) {
      for (size_t k = 0; k < rows_; k += run_rows) {
        write_int4_group(codes_ + k, panel.from(k / run_rows * int4_group_lines, 0));
      }
    } else {
      for (size_t k = 0; k < rows_; k += 4) {
        store_words(panel.address(k / 4, 0), word_of([&](size_t i) { return codes_[k + i]; }));
      }
    }
    size_t count = 0;
    for (size_t lane = 0; lane < lanes; ++lane) count += size_t(lost[lane]);
    return count;
  }

  const Matrix from_;
  const NarrowMatrix to_;
  const size_t rows_, padded_rows_;
  Vec *const weights_, *const codes_;
  Vec* const sums_;  // They are done with before the codes begin.
  float* const inverse_scales_;
};

size_t encode(const Matrix& from, const NarrowMatrix& to, float* room) {
  return Encoder(from, to, room).encode();
}

}  // namespace
}  // namespace plait
