// Interprets an expression on tiles of elements. Each register is an array that stays in the
// first-level cache, and each instruction is one vector loop over a tile, so that choosing the
// instruction costs little. Short rows of many blocks share one tile.
#pragma once

#include <math.h>

#include "backend/cpu/kernels/gelu.h"
#include "backend/cpu/kernels/random.h"
#include "backend/cpu/kernels/sums.h"

namespace plait {
namespace {

// NumPy's remainder has the sign of the divisor.
float float_remainder(float a, float b) {
  const float rest = __builtin_fmodf(a, b);
  return rest == 0 ? __builtin_copysignf(0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}

float float_floor_divide(float a, float b) {
  if (b == 0) return a / b;
  const float rest = __builtin_fmodf(a, b);
  const bool rounds_down = rest != 0 && (rest < 0) != (b < 0);
  return float(__builtin_round((double(a) - rest) / b) - rounds_down);
}

// Plain `lgammaf` writes to a global variable.
float float_log_gamma(float x) {
  int sign;
  return lgammaf_r(x, &sign);
}

// Either of those two. While the quotient is small, what it leaves is exact in doubles.
template <bool gives_remainder>
PLAIT_INLINE Vec divide_evenly(Vec a, Vec b) {
  const Vec nearest = (a / b + float_rounder) - float_rounder;
  const Vec rest = in_doubles([](auto a, auto b, auto q) { return a - q * b; }, a, b, nearest);
  const Ints overshoots = Vec(Bits(rest) ^ sign_bit(b)) < 0;
  const Vec result = gives_remainder
                         ? Vec(Bits(absolute(overshoots ? rest + b : rest)) | sign_bit(b))
                     : overshoots ? nearest - 1
                                  : nearest;
  // An infinite divisor makes the rest NaN.
  return where_valid((rest == rest ? absolute(nearest) : splat(infinity)) < 0x1p21f, result, a, b,
                     gives_remainder ? float_remainder : float_floor_divide);
}

PLAIT_INLINE Vec truth(Ints mask) { return Vec(mask & Ints(splat(1))); }

// The others have branches, and so gain nothing from working on several vectors at once.
constexpr bool is_straight(Opcode opcode) {
  using enum Opcode;
  return opcode != log_gamma && opcode != sin && opcode != cos && opcode != power &&
         opcode != floor_divide && opcode != remainder;
}

class TileInterpreter {
 public:
  TileInterpreter(const MapTask& task, float* scratch)
      : task_(task), scratch_(scratch), end_(task.code_length) {
    while (end_ > 0 && !(task.code[end_ - 1].needed_by & task.wanted)) --end_;
    while (constants_ < end_ && task.code[constants_].opcode == Opcode::constant) ++constants_;
    for (size_t k = 0; k < task.inputs + task.outputs; ++k) {
      has_only_floats_ &= task.dtypes[k] == DType::float32;
    }
  }

  bool run() {
    const Map::Argument* arguments = task_.arguments;
    constexpr size_t ahead = 4;
    const size_t argument_count = task_.inputs + task_.outputs;
    for (size_t at = 0; at < task_.block_count; ++at, arguments += argument_count) {
      const Map::Block& block = task_.blocks[at];
      const bool is_alone = block.rows == 1 && block.width >= tile_size / 2;
      next_block_ = is_alone && at + 1 < task_.block_count ? arguments + argument_count : nullptr;
      // A few blocks are likely to be in cache already, having just been computed.
      if (!is_alone && at + ahead < task_.block_count && task_.block_count > 16) {
        prefetch(arguments + ahead * argument_count, (&block)[ahead].width);
      }
      add_block(block, arguments);
    }
    if (filled_ > 0) run_tile();
    return fits_;
  }

 private:
  // Short segments share a tile, and a piece of a long row has a longer one to itself.
  static constexpr size_t tile_size = 256, longest_piece = 512;
  // A segment's last vector may be stored past the end of the tile.
  static constexpr size_t register_floats = longest_piece + 16;
  static_assert(ScalarExpression::most_registers * register_floats <= scratch_floats);

  // Some whole rows of a block, or consecutive elements of one row.
  struct Segment {
    const Map::Block* block;
    const Map::Argument* arguments;
    uint32_t row, rows, column, width, count;

    PLAIT_INLINE bool is_one_run(const Map::Argument& argument) const {
      return rows == 1 || (argument.row_stride == width && !argument.repeated);
    }
    PLAIT_INLINE size_t offset(const Map::Argument& argument) const {
      return size_t(row) * argument.row_stride + (argument.repeated ? 0 : column);
    }
    // Calls visit(its place in the argument, its place in the segment, its length) for each run.
    PLAIT_INLINE void for_each_run(const Map::Argument& argument, auto visit) const {
      const size_t stride = argument.row_stride, first = offset(argument);
      if (is_one_run(argument)) return visit(first, 0, count);
      for (size_t at = 0; at < rows; ++at) visit(first + at * stride, at * width, width);
    }
  };

  PLAIT_INLINE void add_block(const Map::Block& block, const Map::Argument* arguments) {
    const uint32_t width = block.width;
    if (width == 0) return;
    if (block.rows == 1 && width <= tile_size)
      return add({&block, arguments, 0, 1, 0, width, width});
    // Only whole vectors can be read in place, so the odd columns of long rows come separately.
    const uint32_t odd = block.rows > 1 && width > tile_size / 2 ? width % lanes : 0;
    add_columns(block, arguments, 0, width - odd);
    if (odd > 0) add_columns(block, arguments, width - odd, width);
  }

  void add_columns(const Map::Block& block, const Map::Argument* arguments, uint32_t left,
                   uint32_t right) {
    const uint32_t together = right - left >= tile_size / 2 ? 1 : tile_size / (right - left);
    for (uint32_t row = 0, rows; row < block.rows; row += rows) {
      rows = uint32_t(min(together, block.rows - row));
      for (uint32_t column = left, count; column < right; column += count) {
        count = uint32_t(min(longest_piece, right - column));
        add({&block, arguments, row, rows, column, count, rows * count});
      }
    }
  }

  PLAIT_INLINE void prefetch(const Map::Argument* arguments, size_t width) const {
    for (size_t k = 0; k < task_.inputs + task_.outputs; ++k) {
      if (!arguments[k].data || arguments[k].repeated) continue;
      fetch(reinterpret_cast<const float*>(arguments[k].data), min(width, 128));
    }
  }

  PLAIT_INLINE void add(Segment segment) {
    if (filled_ > 0 && filled_ + segment.count > tile_size) run_tile();
    segments_[segment_count_++] = segment;
    filled_ += segment.count;
    // A long segment runs alone, since its inputs can then be read where they lie.
    if (segment.count >= tile_size / 2) run_tile();
  }

  PLAIT_INTERLEAVED void run_tile() {
    const Segment lone = segments_[0];
    const bool in_place = segment_count_ == 1 && filled_ % lanes == 0;
    // Where an argument can be read or written as it lies, or null.
    const auto place_of = [&](size_t number) __attribute__((always_inline)) -> float* {
      const Map::Argument& argument = lone.arguments[number];
      if (!in_place || argument.repeated || argument.add || !argument.data) return nullptr;
      if (!has_only_floats_ && task_.dtypes[number] != DType::float32) return nullptr;
      if (!lone.is_one_run(argument)) return nullptr;
      return reinterpret_cast<float*>(argument.data) + size_t(lone.row) * argument.row_stride +
             lone.column;
    };
    size_t to_fetch = next_block_ || is_beyond_the_cache() ? task_.inputs + task_.outputs : 0;
    // Constants keep their registers, and are filled again only for a longer tile.
    const Instruction* next = task_.code + (filled_ > longest_ ? 0 : constants_);
    for (const Instruction* const end = task_.code + end_; next < end; ++next) {
      const Instruction& instruction = *next;
      if (!(instruction.needed_by & task_.wanted)) continue;
      float* result = scratch_ + instruction.result * register_floats;
      if (instruction.opcode == Opcode::input) {
        const float* given = place_of(instruction.input);
        registers_[instruction.result] = given ? given : load(instruction.input, result);
        continue;
      }
      if (instruction.output && instruction.opcode > Opcode::random) {
        if (float* place = place_of(task_.inputs + instruction.output - 1)) result = place;
      }
      execute(instruction, result, to_fetch ? upcoming(--to_fetch) : nullptr);
      registers_[instruction.result] = result;
    }
    if (filled_ > longest_) longest_ = filled_;
    size_t start = 0;
    for (size_t at = 0; at < segment_count_; start += segments_[at++].count) {
      for (size_t output = 0; output < task_.outputs; ++output) {
        const size_t number = task_.inputs + output;
        const void* to = segments_[at].arguments[number].data;
        const float* from = registers_[task_.output_registers[output]] + start;
        if (to && (to != from || segments_[at].arguments[number].add))
          store(from, segments_[at], number);
      }
    }
    segment_count_ = filled_ = 0;
  }

  PLAIT_INLINE bool is_beyond_the_cache() const {
    const Map::Block& block = *segments_[0].block;
    return size_t(block.rows) * block.width >= 1 << 17;
  }

  // Memory would idle while a tile works on its registers. So each loop fetches the next tile's
  // part of one of the arguments.
  PLAIT_INLINE const float* upcoming(size_t number) const {
    const Map::Argument& argument = (next_block_ ? next_block_ : segments_[0].arguments)[number];
    if (!argument.data || argument.repeated || task_.dtypes[number] != DType::float32)
      return nullptr;
    return reinterpret_cast<const float*>(argument.data) + segments_[0].offset(argument) +
           (next_block_ ? 0 : filled_);
  }

  template <size_t arity, size_t together>
  PLAIT_INLINE void loop(const Instruction& instruction, float* result, const float* upcoming,
                         auto function) const {
    const float* x[3] = {};
    for (size_t k = 0; k < arity; ++k) x[k] = registers_[instruction.operands[k]];
    const auto step = [&]<size_t count>(size_t at) __attribute__((always_inline)) {
      Vec values[count];
      if (upcoming) {
#pragma GCC unroll 4
        for (size_t k = 0; k < count * lanes; k += 16) __builtin_prefetch(upcoming + at + k);
      }
#pragma GCC unroll 4
      for (size_t k = 0; k < count; ++k) {
        const FullVector vector{at + k * lanes};
        if constexpr (arity == 0) values[k] = function();
        if constexpr (arity == 1) values[k] = function(vector.load(x[0]));
        if constexpr (arity == 2) values[k] = function(vector.load(x[0]), vector.load(x[1]));
        if constexpr (arity == 3) {
          values[k] = function(vector.load(x[0]), vector.load(x[1]), vector.load(x[2]));
        }
      }
#pragma GCC unroll 4
      for (size_t k = 0; k < count; ++k) FullVector{at + k * lanes}.store(result, values[k]);
    };
    // Several vectors at once give the processor independent work while each waits on its last
    // step.
    size_t at = 0;
    const size_t end = filled_,
                 together_end = (end + lanes - 1) / (together * lanes) * (together * lanes);
    for (; at != together_end; at += together * lanes) step.template operator()<together>(at);
    for (; together > 1 && at < end; at += lanes) step.template operator()<1>(at);
  }

  PLAIT_INLINE void execute(const Instruction& instruction, float* result, const float* upcoming) {
#define PLAIT_CASE(opcode, arity, parameters, value)                      \
  case Opcode::opcode:                                                    \
    loop<arity, is_straight(Opcode::opcode) ? 4 : 1>(                     \
        instruction, result, upcoming,                                    \
        [&] parameters __attribute__((always_inline)) { return value; }); \
    break;
#define PLAIT_UNARY(opcode, value) PLAIT_CASE(opcode, 1, (Vec x), value)
#define PLAIT_BINARY(opcode, value) PLAIT_CASE(opcode, 2, (Vec a, Vec b), value)
    const float constant = instruction.constant;
    switch (instruction.opcode) {
      case Opcode::input:
        break;
      case Opcode::random:
        draw_random(instruction.input, result);
        break;
        PLAIT_CASE(constant, 0, (), splat(constant))
        PLAIT_UNARY(negate, -x)
        PLAIT_UNARY(absolute, absolute(x))
        PLAIT_UNARY(square_root, square_root(x))
        PLAIT_UNARY(exp, exp(x))
        PLAIT_UNARY(expm1, expm1(x))
        PLAIT_UNARY(log, log(x))
        PLAIT_UNARY(log1p, log1p(x))
        PLAIT_UNARY(tanh, tanh(x))
        PLAIT_UNARY(sigmoid, sigmoid(x))
        PLAIT_UNARY(erf, erf(x))
        PLAIT_UNARY(gelu, gelu(x))
        PLAIT_UNARY(log_gamma, by_lane(x, float_log_gamma))
        PLAIT_UNARY(sin, sine<false>(x))
        PLAIT_UNARY(cos, sine<true>(x))
        PLAIT_UNARY(floor, floor(x))
        PLAIT_BINARY(add, a + b)
        PLAIT_BINARY(subtract, a - b)
        PLAIT_BINARY(multiply, a * b)
        PLAIT_BINARY(divide, a / b)
        PLAIT_BINARY(power, power(a, b))
        PLAIT_BINARY(floor_divide, divide_evenly<false>(a, b))
        PLAIT_BINARY(remainder, divide_evenly<true>(a, b))
        PLAIT_BINARY(maximum, a != a ? a : larger(a, b))
        PLAIT_BINARY(minimum, a != a ? a : smaller(a, b))
        PLAIT_BINARY(less, truth(a < b))
        PLAIT_BINARY(less_equal, truth(a <= b))
        PLAIT_BINARY(equal, truth(a == b))
        PLAIT_BINARY(tanh_gradient, (1 - a * a) * b)
        PLAIT_BINARY(sigmoid_gradient, a * (1 - a) * b)
        PLAIT_BINARY(gelu_gradient, gelu_slope(a) * b)
        PLAIT_CASE(select, 3, (Vec condition, Vec a, Vec b), condition != 0 ? a : b)
    }
#undef PLAIT_CASE
#undef PLAIT_UNARY
#undef PLAIT_BINARY
  }

  // Copies an input's elements into `tile`, and gives that.
  [[gnu::noinline]] const float* load(size_t number, float* tile) const {
    const DType dtype = task_.dtypes[number];
    float* to = tile;
    for (size_t at = 0; at < segment_count_; to += segments_[at++].count) {
      const Segment& segment = segments_[at];
      const Map::Argument& argument = segment.arguments[number];
      if (dtype != DType::float32) {
        dtype == DType::int64 ? convert<int64_t>(segment, argument, to)
                              : convert<uint8_t>(segment, argument, to);
        continue;
      }
      const auto* data = reinterpret_cast<const float*>(argument.data);
      if (argument.repeated) {
        segment.for_each_run(argument, [=](size_t from, size_t place, size_t count) {
          const Vec value = splat(data[from]);
          for (size_t k = 0; k < count; k += lanes) FullVector{place + k}.store(to, value);
        });
      } else {
        segment.for_each_run(
            argument, [=](size_t from, size_t place, size_t count) __attribute__((always_inline)) {
              for_each_vector(count, [=](auto vector) {
                FullVector{place + vector.at}.store(to, vector.load(data + from));
              });
            });
      }
    }
    return tile;
  }

  template <class T>
  static void convert(const Segment& segment, const Map::Argument& argument, float* to) {
    const T* data = reinterpret_cast<const T*>(argument.data);
    const bool repeated = argument.repeated;
    segment.for_each_run(argument, [=](size_t from, size_t place, size_t count) {
      if (repeated) {
        for (size_t k = 0; k < count; ++k) to[place + k] = float(data[from]);
      } else {
        for (size_t k = 0; k < count; ++k) to[place + k] = float(data[from + k]);
      }
    });
  }

  void draw_random(size_t key_input, float* to) const {
    for (size_t at = 0; at < segment_count_; to += segments_[at++].count) {
      const Segment& segment = segments_[at];
      const auto key = *reinterpret_cast<const uint64_t*>(segment.arguments[key_input].data);
      const Map::Block& block = *segment.block;
      for (size_t row = 0; row < segment.rows; ++row) {
        const size_t first =
            block.position + (segment.row + row) * block.position_stride + segment.column;
        for (size_t k = 0; k < segment.width; k += lanes) {
          FullVector{row * segment.width + k}.store(to, draw(key, first + k));
        }
      }
    }
  }

  PLAIT_INLINE void store(const float* from, const Segment& segment, size_t number) {
    const Map::Argument argument = segment.arguments[number];
    segment.for_each_run(
        argument, [&](size_t offset, size_t place, size_t count) __attribute__((always_inline)) {
          store_run(from + place, argument, task_.dtypes[number], offset, count);
        });
  }

  PLAIT_INLINE void store_run(const float* from, const Map::Argument& argument, DType dtype,
                              size_t offset, size_t count) {
    if (dtype == DType::float32) {
      float* to = reinterpret_cast<float*>(argument.data) + offset;
      if (argument.repeated) {
        *to += float(sum(from, count));
      } else if (from != to || argument.add) {
        copy_or_add(from, {to, !argument.add}, count);
      }
    } else if (dtype == DType::boolean) {
      uint8_t* to = reinterpret_cast<uint8_t*>(argument.data) + offset;
      for (size_t k = 0; k < count; ++k) to[k] = from[k] != 0;
    } else {
      int64_t* to = reinterpret_cast<int64_t*>(argument.data) + offset;
      for_each_vector(count, [&](auto vector) {
        const Vec v = vector.load(from);
        fits_ &= !lane_bits(~((v == -0x1p63f ? Vec{} : absolute(v)) < 0x1p63f));
      });
      for (size_t k = 0; fits_ && k < count; ++k) to[k] = int64_t(from[k]);
    }
  }

  const MapTask task_;
  float* const scratch_;
  const float* registers_[ScalarExpression::most_registers];
  Segment segments_[tile_size];
  size_t segment_count_ = 0, filled_ = 0, longest_ = 0;
  size_t constants_ = 0, end_;  // How many instructions are constants, and where those wanted end.
  const Map::Argument* next_block_ = nullptr;  // If the loops are to fetch it.
  bool has_only_floats_ = true, fits_ = true;
};

bool map(const MapTask& task, float* scratch) { return TileInterpreter(task, scratch).run(); }

}  // namespace
}  // namespace plait
