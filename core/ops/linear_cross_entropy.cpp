// The cross entropy of `x @ matrix`, whose scores exist only for a few rows at a time.
#include <functional>

#include "base/error.h"
#include "graph/batch.h"
#include "ops/registry.h"

namespace plait {
namespace {

enum Slot : size_t { x, labels, matrix };
// With `saves_slopes`, forward also finds the gradient of each loss for its row of x. Unless the
// matrix wants a gradient too, backward then need not compute the scores again.
enum Attribute { transposed, saves_slopes };

// Each chunk reads the whole matrix, so it needs some hundreds of rows to be fast.
constexpr size_t most_scores = 1 << 24, least_rows = 64, most_rows = 512;

size_t rows_of(const Member& member) { return member.signature.result->size; }
size_t width_of(const Member& member) { return size_t(member.signature.shape(x)[1]); }
size_t classes_of(const Signature& signature) { return signature.indices->length; }
float* statistics_of(const Member& member) { return member.output() + rows_of(member); }
float* slopes_of(const Member& member) {
  return statistics_of(member) + Normalize::saved_per_row * rows_of(member);
}

// Some rows of members that have one matrix, and their scores.
class Chunk {
 public:
  struct Part {
    Member member;
    size_t first, rows;
    size_t at;  // Its first row in the chunk.
  };

  Chunk(Batch& batch, std::span<const Part> parts, float* scores)
      : parts(parts),
        rows(parts.back().at + parts.back().rows),
        width(width_of(parts[0].member)),
        batch_(batch),
        first_(parts[0].member),
        classes_(classes_of(first_.signature)),
        scores_(scores) {}

  void score() const {
    Product& product = new_product(false);
    for_each_row([&](const Member& member, size_t row, size_t at) {
      product.add_row(member.input(x) + row * width, scores_ + at * classes_, nullptr);
    });
    batch_.device().submit(product);
  }

  void find_losses() const {
    normalize(false, [](const Part&) { return nullptr; });
  }
  // Replaces the scores with their gradient. `dy(part)` has the gradient of each of its losses.
  void flow_to_scores(auto dy) const { normalize(true, dy); }

  // `to(member, row, at)` is where the gradient of that row goes.
  void flow_to_rows(auto to) const {
    Product& product = new_product(true);
    for_each_row([&](const Member& member, size_t row, size_t at) {
      product.add_row(scores_ + at * classes_, to(member, row, at), nullptr);
    });
    batch_.device().submit(product);
  }

  void flow_to_matrix() const {
    const bool flipped = first_.signature.attributes[transposed];
    const size_t height = flipped ? classes_ : width, columns = flipped ? width : classes_;
    const Destination to = first_.destination(matrix);
    Product& product = new_command<Product>();
    product.groups.push_back({.rows = height,
                              .right = {Matrix::scattered, rows, columns},
                              .precision = batch_.precision()});
    product.add_result_rows(to, height, columns);
    for_each_row([&](const Member& member, size_t row, size_t at) {
      const float *input = member.input(x) + row * width, *gradient = scores_ + at * classes_;
      product.left.push_back(flipped ? gradient : input);
      product.right_rows.push_back(flipped ? input : gradient);
    });
    batch_.device().submit(product);
  }

  const std::span<const Part> parts;
  const size_t rows, width;

 private:
  void for_each_row(auto visit) const {
    for (const auto& [member, first, count, at] : parts) {
      for (size_t row = 0; row < count; ++row) visit(member, first + row, at + row);
    }
  }

  Product& new_product(bool backward) const {
    const bool flipped = first_.signature.attributes[transposed];
    const Array* stored = first_.array(matrix);
    Product& product = new_command<Product>();
    product.groups.push_back({.rows = rows,
                              .right = {flipped != backward ? Matrix::transposed : Matrix::plain,
                                        backward ? classes_ : width, backward ? width : classes_,
                                        first_.input(matrix), flipped ? width : classes_},
                              .storage = stored ? stored->type.storage : Storage::plain,
                              .precision = batch_.precision(),
                              .sums_in_any_order = backward});
    return product;
  }

  void normalize(bool backward, auto dy) const {
    Normalize& command = new_command<Normalize>();
    command.kind = Normalize::Kind::cross_entropy, command.backward = backward;
    for (const Part& part : parts) {
      const auto& [member, first, count, at] = part;
      float* scores = scores_ + at * classes_;
      command.items.push_back({.rows = count,
                               .width = classes_,
                               .x = scores,
                               .y = member.output() + first,
                               .saved = statistics_of(member) + Normalize::saved_per_row * first,
                               .extra = member.input<std::byte>(labels) + first * sizeof(int64_t),
                               .dy = dy(part),
                               .dx = {backward ? scores : nullptr, true}});
    }
    batch_.device().submit(command);
  }

  Batch& batch_;
  const Member& first_;
  const size_t classes_;
  float* const scores_;
};

bool have_one_matrix(const Member& a, const Member& b) {
  return a.operand(matrix) == b.operand(matrix) &&
         a.signature.operands[matrix] == b.signature.operands[matrix] &&
         a.signature.attributes == b.signature.attributes;
}

// Cuts the rows of the wanted members into chunks of about equal size.
void for_each_chunk(Batch& batch, auto wanted, auto run) {
  size_t total = 0, classes = 1;
  for (const Member member : batch) {
    if (!wanted(member)) continue;
    total += rows_of(member), classes = std::max(classes, classes_of(member.signature));
  }
  if (total == 0) return;
  const size_t most = std::clamp(most_scores / classes, least_rows, most_rows);
  const size_t chunks = (total + most - 1) / most, room = (total + chunks - 1) / chunks;
  float* const scores = batch.temporary(room * classes);
  std::vector<Chunk::Part> parts;
  size_t used = 0;
  const auto flush = [&] { run(Chunk(batch, parts, scores)), parts.clear(), used = 0; };
  for (const Member member : batch) {
    for (size_t first = 0, rows; wanted(member) && first < rows_of(member); first += rows) {
      if (used == room || (used > 0 && !have_one_matrix(member, parts[0].member))) flush();
      rows = std::min(rows_of(member) - first, room - used);
      parts.push_back({member, first, rows, std::exchange(used, used + rows)});
    }
  }
  flush();
}

bool slopes_suffice(const Member& member) {
  return member.signature.attributes[saves_slopes] && !member.needs_gradient(matrix);
}

void scale_slopes(Batch& batch) {
  static const ScalarExpression expression = [] {
    ExpressionBuilder in;
    const Scalar slope = in.input(0);
    return in.finish({{slope * in.input(1)}});
  }();
  Map& command = new_command<Map>();
  command.expression = &expression, command.domain = DType::float32, command.wanted = 1;
  std::fill_n(command.dtypes.extend(3), 3, DType::float32);
  const auto bytes = [](const float* data) {
    return reinterpret_cast<std::byte*>(const_cast<float*>(data));
  };
  for (const Member member : batch) {
    if (!slopes_suffice(member) || member.signature.size(x) == 0) continue;
    const auto width = uint32_t(width_of(member));
    const Destination to = member.destination(x);
    command.blocks.push_back({uint32_t(rows_of(member)), width});
    command.arguments.append({{bytes(slopes_of(member)), width},
                              {bytes(member.gradient()), 1, true},
                              {bytes(to.data), width, false, !to.overwrite}});
  }
  if (!command.blocks.empty()) batch.device().submit(command);
}

class LinearCrossEntropy final : public Primitive {
 public:
  LinearCrossEntropy() : Primitive("linear_cross_entropy", {"transposed", "saves_slopes"}) {}

  DType operand_dtype(size_t slot, DType, DType) const override {
    return slot == labels ? DType::int64 : DType::float32;
  }
  bool reads_narrow(size_t slot, std::span<const int64_t>,
                    std::span<const Type* const>) const override {
    return slot == matrix;
  }

  Type infer(Signature& signature) const override {
    signature.expect_operands(3, 3);
    const Shape &rows = signature.shape(x), &weights = signature.shape(matrix);
    const bool flipped = signature.attributes[transposed];
    if (rows.rank() != 2 || weights.rank() != 2 || rows[1] != weights[flipped] ||
        signature.shape(labels) != rows.first(1)) {
      fail(Fault::value, "expected rows that fit the matrix, and a label for each, got shapes ",
           rows, ", ", weights, " and ", signature.shape(labels));
    }
    signature.indices = {size_t(weights[!flipped]), false};
    signature.saved = Normalize::saved_per_row * size_t(rows[0]) +
                      (signature.attributes[saves_slopes] ? rows.size() : 0);
    signature.work = 1 + size_t(rows[0]) * weights.size();
    signature.gain = Signature::Gain::much;
    signature.batch_key = signature.shared(matrix);
    return rows.first(1);
  }

  void forward(Batch& batch) const override {
    static const std::vector<float> ones(most_rows, 1);
    const auto all = [](const Member&) { return true; };
    for_each_chunk(batch, all, [&](const Chunk& chunk) {
      chunk.score();
      chunk.find_losses();
      if (!chunk.parts[0].member.signature.attributes[saves_slopes]) return;
      const void* dy = batch.device().stage(ones.data(), chunk.rows * sizeof(float));
      chunk.flow_to_scores([&](const Chunk::Part&) { return static_cast<const float*>(dy); });
      chunk.flow_to_rows([&](const Member& member, size_t row, size_t) {
        return slopes_of(member) + row * chunk.width;
      });
    });
  }

  void backward(Batch& batch) const override {
    scale_slopes(batch);
    for_each_chunk(batch, std::not_fn(slopes_suffice), [&](const Chunk& chunk) {
      chunk.score();
      chunk.flow_to_scores(
          [](const Chunk::Part& part) { return part.member.gradient() + part.first; });
      if (chunk.parts[0].member.needs_gradient(matrix)) chunk.flow_to_matrix();
      // Several members may have the same rows, so their gradients are added one after another.
      float* const dx = batch.temporary(chunk.rows * chunk.width);
      chunk.flow_to_rows([&](const Member&, size_t, size_t at) { return dx + at * chunk.width; });
      Copy& copy = new_command<Copy>();
      for (const auto& [member, first, rows, at] : chunk.parts) {
        const Destination to{member.accumulator(x)};
        copy.add_run(dx + at * chunk.width, to + first * chunk.width, rows * chunk.width);
      }
      if (!copy.blocks.empty()) batch.device().submit(copy);
    });
  }
};

}  // namespace

Primitives linear_cross_entropy_primitives() { return {std::make_shared<LinearCrossEntropy>()}; }

}  // namespace plait
