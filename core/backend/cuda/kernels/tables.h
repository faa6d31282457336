// What the host tells each kernel. Both sides compile this file, so it includes no library.
#pragma once

#include "backend/opcode.h"
#include "backend/update_rules.h"

namespace plait::cuda {

using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

constexpr u32 threads = 128;             // In every block.
constexpr u32 block_span = 4 * threads;  // The elements of a block whose threads work alone.

enum class Stored : unsigned char { boolean, int64, float32 };

// The first bad input that a kernel has met. The kernel skips it, and the next wait throws.
struct Complaint {
  enum Kind : u32 { none, bad_index, zero_divisor, too_large, bad_power };
  u32 kind;
  u32 wraps;
  i64 index;
  u64 length;
};

// Some blocks' work. Each takes the same elements of `count` items, in order.
struct Task {
  u32 item, count;
  u32 first_block;
};

// The argument of most kernels.
template <class Item>
struct Work {
  const Item* items;
  const Task* tasks;  // Null if there is one for each item, and all have `blocks_each`.
  Complaint* complaint;
  u32 task_count, blocks_each;
};

// An array seen as outer x length x inner. A line is the `length` elements along the middle axis.
struct Extents {
  u32 outer, length, inner;
};

struct FillItem {
  static constexpr u32 most_bytes = 16384;
  char* to;
  const char* from;  // Null stands for zeros.
  u32 bytes;
};

// One of the arrays that add up to a SumItem. It counts `repeats` times, each a stride further.
struct Addend {
  const void* from;
  i64 row_stride, step, repeat_stride;
  u32 repeats;
  u32 first_term;  // The repeats of the item's earlier addends.
};

// A block of distinct elements. Unless they are floats, it has one addend, which is copied.
struct SumItem {
  void* to;
  i64 row_stride, step;
  u32 rows, width;
  u32 first_addend, count;
  u32 terms;            // The sum of its addends' repeats.
  unsigned char lanes;  // How many threads share each element.
  Stored stored;
  bool add;
  bool in_bfloat16;  // Whether the result is rounded to that.
};

struct SumWork {
  Work<SumItem> work;
  const Addend* addends;
};

struct NarrowLayout {
  static constexpr u32 header_bytes = 64, panel_columns = 64, cache_line_words = 16;
};

struct GatherItem {
  void *whole, *picked;
  const void* indices;  // Null picks every entry.
  u32 count;
  Extents extents;
  Stored stored;
  bool wraps, by_element;
  bool narrow;  // Whether `whole` is a matrix of bfloat16.
  // A scatter cuts the indices into this many stretches, and `whole` has a copy for each.
  u32 stretches = 1;
};

struct ReduceItem {
  enum Kind : unsigned char { sum, max, min, argmax, argmin, norm };
  const void* x;
  void* result;
  const float* gradient;
  const void* segments;
  u32 segment_count;
  Extents extents;
  u32 lanes;
  Kind kind;
  Stored stored;
};

struct ScanItem {
  const void* x;
  void* result;
  Extents extents;
  u32 lanes;
  Stored stored;
  bool add, reverse;
};

// One pass of a merge sort of positions.
struct SortItem {
  static constexpr u32 first_run = 256;
  const void* x;
  const u32* from;  // Sorted runs of `run` positions. The first pass has none.
  u32* to;          // The last pass has none, and writes `count` of the `positions`.
  void* positions;
  Extents extents;
  u32 run, count;
  Stored stored;
  bool descending;
};

struct RowItem {
  enum Kind : unsigned char {
    softmax,
    log_softmax,
    logsumexp,
    cross_entropy,
    layer_norm,
    rms_norm,
    hinge
  };
  static constexpr u32 saved_per_row = 3, rows_per_gain_term = 16;
  const float *x, *margin, *gain, *bias, *dy;
  float *y, *saved, *dx, *gain_terms;
  const void* extra;
  u32 rows, width;
  Kind kind;
  bool extra_repeated, overwrite;
};

// Where some rows of floats are: evenly spaced, or else as a list of their addresses says.
struct RowList {
  static constexpr u64 listed = 1;  // No stride is odd.
  u64 first, stride;                // In bytes.
};

// Its blocks take tiles of the result, row by row. Each sums one span of the inner axis at a time.
struct ProductItem {
  static constexpr u32 tile_rows = 32, tile_columns = 64, span = 256;
  RowList left, right, addend, out;
  // If given, each span has blocks of its own, which leave their result here for `product_sums`.
  float* partial_results;
  u32 rows, inner, columns;
  bool left_transposed, right_transposed, in_bfloat16;
  bool narrow;  // Whether `right` starts a matrix of bfloat16.
};

struct SquaresItem {
  static constexpr u32 most_elements = 1 << 15;
  const float* data;
  double* total;
  u32 count;
};

struct UpdateWork {
  const float *weights, *gradient;
  float *updated, *state[most_states];  // Null beyond those that the rule keeps.
  const void* rows;
  u32 count, width;
  Rule rule;
  RuleSettings settings;
};

// Several updates of different arrays. They travel as the kernel's argument, which needs no memory.
struct Updates {
  static constexpr u32 most = 24;
  UpdateWork items[most];
  u32 end_block[most];  // One past each item's last block.
  u32 count;
};
static_assert(sizeof(Updates) <= 4096);

struct MapItem {
  u32 rows, width, position, position_stride;
};

struct MapArgument {
  void* data;
  u32 row_stride;
  bool repeated, add;
};

struct MapStep {
  static constexpr u32 most_registers = 256;
  Opcode opcode;
  unsigned char result, operands[3], input;
  unsigned short unused;  // Fills the padding, so that equal steps have equal bytes.
  float constant;
};

struct MapWork {
  Work<MapItem> work;
  const MapArgument* arguments;  // For each item, the inputs and then the outputs.
  u32 inputs, outputs;
  // Only the interpreter reads the rest.
  const Stored* stored;  // For each of an item's arguments.
  const MapStep* steps;
  const unsigned char* output_registers;
  u32 step_count;
};

}  // namespace plait::cuda
