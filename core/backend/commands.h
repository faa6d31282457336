// The few kinds of work that a back end runs. A command lists addresses in the device's memory,
// and extents, for all the members of one batch. Members may differ in their extents.
//
// The entries of a command take effect as if in order. Several may add to the same elements, and
// the first of those may overwrite them. No entry reads what another writes.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>
#include <optional>

#include "backend/expression.h"
#include "backend/update_rules.h"
#include "base/dtype.h"
#include "base/list.h"
#include "memory/pool.h"

namespace plait {

// How an array holds its elements. A narrow one is a NarrowMatrix, and its dtype is float32.
enum class Storage : uint8_t { plain, bfloat16, int8, int4 };

// What a product rounds both of its sides to. Its sums are always float32.
enum class Precision : uint8_t { float32, bfloat16 };

// Where a result goes, or nowhere if `data` is null.
struct Destination {
  float* data = nullptr;
  bool overwrite = false;  // Otherwise the result is added to what is there.

  Destination operator+(size_t offset) const { return {data ? data + offset : nullptr, overwrite}; }
};

// Evaluates an expression at each element of some two-dimensional blocks.
struct Map {
  struct Block {
    uint32_t rows, width;
    // For random numbers: the position of its first element, and the distance between its rows.
    uint32_t position, position_stride;
  };
  struct Argument {
    std::byte* data;  // An output whose data is null is not stored.
    uint32_t row_stride;
    bool repeated;  // One element stands for a whole row. An output gets the row's sum.
    bool add;       // For float32 outputs. Those that are broadcast always add.
  };

  size_t arguments_per_block() const { return dtypes.size(); }
  void clear() { dtypes.clear(), blocks.clear(), arguments.clear(); }

  const ScalarExpression* expression;
  // What the arithmetic is done in, float32 or int64. Arguments are converted to it and from it.
  // An integer division by zero throws, and so does a power or a float that no int64 can hold.
  DType domain;
  uint32_t wanted;     // A bit for each output that some block stores.
  List<DType> dtypes;  // Of the expression's inputs, and then of its outputs.
  List<Block> blocks;
  List<Argument> arguments;  // For each block, in the order of `dtypes`.
};

[[noreturn]] void refuse_zero_divisor();
[[noreturn]] void refuse_conversion_to_int64();
[[noreturn]] void refuse_integer_power();

// The elementwise half of an LSTM step, or its gradient. It is the one formula that matters enough
// for a back end to have a kernel of its own. One that has none gets a Map instead.
struct LstmCells {
  static constexpr size_t saved_per_element = 5;
  // One member, which has `size` elements in rows of `width`.
  struct Cell {
    uint32_t size, width;
    bool old_repeated;  // One number stands for the whole of the old cell.
    const float* old;
    float *state, *cell, *saved;  // The new ones, and what forward leaves for backward.
    // Only for forward. A row's gates are input, forget, output and candidate, side by side.
    const float *gates, *forget_bias;
    // Only for backward.
    const float *d_state, *d_cell;
    Destination d_gates, d_old;
  };

  void clear() { cells.clear(); }

  bool backward;
  List<Cell> cells;
};

// Copies two-dimensional blocks, or adds them to their destinations.
struct Copy {
  struct Strides {
    int64_t row, element;
  };
  struct Block {
    const std::byte* from;
    std::byte* to;
    uint32_t rows, width;
    Strides from_strides, to_strides;  // A destination's stride of zero sums, and needs `add`.
    bool add;                          // Only for float32.
  };

  [[gnu::always_inline]] void add_run(const void* from, void* to, size_t count, bool add = false) {
    blocks.push_back({static_cast<const std::byte*>(from),
                      static_cast<std::byte*>(to),
                      1,
                      uint32_t(count),
                      {0, 1},
                      {0, 1},
                      add});
  }
  void add_run(const float* from, Destination to, size_t count) {
    if (to.data) add_run(from, to.data, count, !to.overwrite);
  }
  void clear() { dtype = DType::float32, blocks.clear(); }

  DType dtype;
  List<Block> blocks;
};

// An array seen as outer x length x inner, where `length` is that of one chosen axis.
struct AxisExtents {
  size_t outer, length, inner;
};

// Picks entries along an axis by their indices, or adds entries to the places that indices pick.
// It throws if an index is out of range.
struct Gather {
  struct Item {
    std::byte* whole;   // Has the `extents`.
    std::byte* picked;  // The same, with `count` in place of the length.
    const int64_t* indices;
    size_t count;
    AxisExtents extents;
    bool wraps;  // Whether a negative index counts from the end.
    // If narrow, `whole` is a matrix whose rows are picked, and null `indices` pick them all.
    Storage storage = Storage::plain;
    bool by_element = false;  // Whether each element of `picked` has an index of its own.
  };

  void clear() { dtype = DType::float32, scatter = false, items.clear(); }

  DType dtype;
  bool scatter;  // Adds `picked`, which is float32 or int64, into `whole`.
  std::vector<Item> items;
};

// Throws unless each index picks one of `length` entries. The indices are in the host's memory.
void check_indices(std::span<const int64_t> indices, size_t length, bool wraps);

// Sums lists of float32 vectors that may lie anywhere.
struct Sum {
  struct Item {
    Destination total;
    size_t width;
    size_t count;  // Its terms follow those of the item before.
  };

  void clear() { items.clear(), terms.clear(); }

  List<Item> items;
  List<const float*> terms;
};

// Reduces one axis. The first of equal elements wins, and NaN beats any number.
struct Reduce {
  // The norm is the Euclidean one, of float32. It is computed in doubles, and so cannot overflow.
  enum class Kind { sum, max, min, argmax, argmin, norm };
  struct Item {
    const std::byte* x;
    std::byte* result;
    AxisExtents extents;
    // If given, `result` has the shape of `x`, and what flows back from these is added to it.
    const float* gradient = nullptr;
    // Only for argmax. If `segment_count` is set, `segments` gives each entry's segment
    // along the axis, and `result` holds one winner for each segment. An empty segment's winner is
    // `extents.length`. It throws if a segment's number is out of range.
    const int64_t* segments = nullptr;
    std::optional<size_t> segment_count = std::nullopt;
  };

  void clear() { items.clear(); }

  Kind kind;
  DType dtype;  // Of x.
  std::vector<Item> items;
};

// Finds the order of the elements along one axis. NaN is larger than any number, and equal
// elements keep their order in either direction.
struct Sort {
  struct Item {
    const std::byte* x;
    int64_t* positions;  // Has the `extents`, with `count` in place of the length.
    AxisExtents extents;
    size_t count;  // Only this many of the first positions are wanted.
    bool descending;
  };

  void clear() { items.clear(); }

  DType dtype;  // Of x.
  std::vector<Item> items;
};

// Running sums along one axis, each of which includes its own element.
struct Scan {
  struct Item {
    const std::byte* x;
    std::byte* result;
    AxisExtents extents;
    bool add = false;  // Whether the sums are added to what `result` holds.
  };

  void clear() { dtype = DType::float32, reverse = false, items.clear(); }

  DType dtype;   // float32 or int64.
  bool reverse;  // Whether the sums start from the end.
  std::vector<Item> items;
};

// Softmax and its relatives, or their gradients, on each row of some matrices.
struct Normalize {
  enum class Kind {
    softmax,
    log_softmax,
    logsumexp,      // One number a row.
    cross_entropy,  // One number a row. It throws if a label is out of range.
    layer_norm,     // To zero mean and unit variance, and then a gain and a bias.
    rms_norm,       // The same, but no mean is taken away.
    hinge,          // How far the other scores come within a margin of the label's, summed.
  };
  static constexpr size_t saved_per_row = 3, rows_per_gain_term = 16;
  struct Item {
    size_t rows, width;
    const float* x;
    float* y;
    float* saved;  // Statistics of each row, which forward leaves for backward.
    // The second operand: int64 labels, or the float32 that is added to the variance.
    const std::byte* extra;
    bool extra_repeated;  // Whether one serves all the rows.
    const float* margin;
    const float* dy;
    Destination dx;
    const float *gain = nullptr, *bias = nullptr;  // One row each. A norm needs no bias.
    // If given, backward writes a row for each `rows_per_gain_term`. Their sum is the gain's
    // gradient.
    float* gain_terms = nullptr;
  };

  bool has_labels() const { return kind == Kind::cross_entropy || kind == Kind::hinge; }
  void clear() { items.clear(); }

  Kind kind;
  bool backward;
  List<Item> items;
};

// Copies of a stored matrix in layouts that a back end prefers, shared by all threads.
class PackedCopies {
 public:
  // After the matrix has changed.
  void clear() {
    std::lock_guard lock(mutex);
    ++version;
    copies[0] = copies[1] = narrow_copies[0] = narrow_copies[1] = {};
  }

  // While the host has a view of the matrix it might write there, so no copy is used or kept.
  void add_view() { ++views; }
  void drop_view() { clear(), --views; }

  struct Packed {
    std::shared_ptr<const Block> block;
    size_t inner = 0;
    size_t demand = 0;
  };
  std::mutex mutex;
  Packed copies[2];         // Plain, transposed.
  Packed narrow_copies[2];  // The same, in bfloat16.
  size_t version = 0;
  std::atomic<size_t> views = 0;
};

// The right side of a product, of `inner` rows and `columns` columns.
struct Matrix {
  enum Layout { plain, transposed, packed, scattered };

  Layout layout;
  size_t inner;
  size_t columns;
  const float* data;
  size_t stride;                       // Between its rows, or its columns if it is transposed.
  const float* const* rows = nullptr;  // Instead of `data`, when it is scattered.
};

// Matrix products whose rows may lie anywhere. In each group, out[i] = addend[i] + left[i] * right.
struct Product {
  // How the rows of one group's result coincide. Those that do are added to in order. If any
  // do so in part, none may be overwritten.
  enum class Overlap : uint8_t { none, whole_rows, partial };
  struct Group {
    size_t rows;
    // If `right` is scattered, the result is a sum of outer products: `left` then lists the left
    // side's columns, and `right_rows` the matching rows of `right`.
    Matrix right;
    PackedCopies* packed = nullptr;  // Given if the matrix is the whole of a stored array.
    Overlap overlap = Overlap::none;
    Storage storage = Storage::plain;  // If narrow, the matrix is the whole of a stored array.
    Precision precision = Precision::float32;
    // Otherwise a row's bits must not depend on the number of rows.
    bool sums_in_any_order = false;
  };

  void add_row(const float* row, float* result, const float* term) {
    left.push_back(row);
    add_result_row(result, term);
  }
  void add_result_row(float* result, const float* term) {
    out.push_back(result);
    addend.push_back(term);
  }
  void add_result_rows(Destination to, size_t rows, size_t columns) {
    float** results = out.extend(rows);
    const float** terms = addend.extend(rows);
    for (size_t row = 0; row < rows; ++row) results[row] = to.data + row * columns;
    to.overwrite ? std::fill_n(terms, rows, nullptr) : std::copy_n(results, rows, terms);
  }
  void clear() { groups.clear(), left.clear(), right_rows.clear(), addend.clear(), out.clear(); }

  // Each group takes its entries of these lists after those of the group before.
  List<Group> groups;
  List<const float*> left, right_rows, addend;  // An addend may be null.
  List<float*> out;
};

// The sum of the squares of each array. It is finite exactly when every element is.
struct SumSquares {
  struct Item {
    const float* data;
    size_t count;
    double* total;  // In the host's memory.
  };

  std::span<const Item> items;
};

// What the update rules are made of; each reads the ones that it needs.
struct Coefficients {
  float scale = 1;  // Of the gradient: clipping, averaging.
  float l2 = 0;     // Adds this much of the weight to the gradient.
  float keep = 1;   // Of the weight: decoupled decay.
  float rate = 0;
  float gain = 1;    // Of the gradient, as it enters a velocity.
  double beta1 = 0;  // These two are doubles because 1 - beta loses digits in a float.
  double beta2 = 0;
  float eps_inside = 0;  // Inside the square root.
  float eps_outside = 0;
};

// It is static for the sake of the CPU's kernels, each set of which needs its own copy.
static constexpr RuleSettings settings_of(const Coefficients& c) {
  const RuleSettings::Average first{float(c.beta1), float(1 - c.beta1)};
  const RuleSettings::Average second{float(c.beta2), float(1 - c.beta2)};
  return {c.scale, c.l2, c.keep, c.rate, c.gain, c.eps_inside, c.eps_outside, first, second};
}

// Gives the rule's position in `update_rules`, or throws.
size_t find_update_rule(std::string_view name);

// The matrix that is the sum of `count` outer products, of rows of `left` with rows of `right`.
struct OuterProducts {
  static constexpr size_t most = 64;

  const float *left, *right;
  size_t count, rows, columns;
};

// Applies an optimizer's rule to weights and to their state.
struct Update {
  static constexpr size_t work_per_element = 32;  // What one costs, in multiply-adds.
  struct Run {
    const float* weights;
    float* updated;         // May be the same as `weights`, or as `gradient`.
    const float* gradient;  // Null means zero.
    float* state[most_states];
    size_t count;
  };

  size_t rule;
  Coefficients coefficients;
  Run run;
  // If given, the gradient has just these distinct rows, each of `run.count` elements. The
  // list is on the device too.
  std::span<const int64_t> rows;
  bool by_rows = false;
  // If given, this is the gradient. Only the host is ever given one.
  std::optional<OuterProducts> factors = std::nullopt;
};

}  // namespace plait
