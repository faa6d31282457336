// Softmax and its relatives, the hinge loss, and the layer norms, all along the last axis.
#include "base/error.h"
#include "graph/batch.h"
#include "ops/registry.h"

namespace plait {
namespace {

using Kind = Normalize::Kind;

class RowWise : public Primitive {
 public:
  RowWise(std::string name, Kind kind, std::vector<std::string> attribute_names = {})
      : Primitive(std::move(name), std::move(attribute_names)), kind_(kind) {}

  // The result has the operand's shape, unless a subclass says otherwise.
  Type infer(Signature& signature) const override {
    const size_t operands = kind_ == Kind::hinge ? 3 : kind_ == Kind::cross_entropy ? 2 : 1;
    signature.expect_operands(operands, operands);
    const Shape& shape = signature.shape(0);
    if (shape.rank() == 0) fail(Fault::value, "expected scores along a last axis, got shape ()");
    const Extents extents{row_shape(signature, false).size(), size_t(shape.back())};
    signature.set_plan(extents);
    signature.saved = kind_ == Kind::softmax ? 0 : Normalize::saved_per_row * extents.rows;
    signature.work = 1 + 32 * signature.size(0);
    return shape;
  }

  void forward(Batch& batch) const final { lower(batch, false); }
  void backward(Batch& batch) const final { lower(batch, true); }

 protected:
  // The shape of one number a row.
  static Shape row_shape(const Signature& signature, bool keep_axis) {
    const Shape& shape = signature.shape(0);
    return shape.first(shape.rank() - 1) + (keep_axis ? Shape{1} : Shape{});
  }

 private:
  struct Extents {
    size_t rows, width;
  };

  void lower(Batch& batch, bool backward) const {
    Normalize& command = new_command<Normalize>();
    command.kind = kind_, command.backward = backward;
    for (const Member member : batch) {
      const Signature& signature = member.signature;
      const auto [rows, width] = signature.plan<Extents>();
      if (backward && !member.needs_gradient(0)) continue;
      const bool has_extra = signature.operands.size() > 1;
      command.items.push_back({.rows = rows,
                               .width = width,
                               .x = member.input(0),
                               .y = member.output(),
                               .saved = member.output() + signature.result->size,
                               .extra = has_extra ? member.input<std::byte>(1) : nullptr,
                               .extra_repeated = has_extra && signature.size(1) == 1,
                               .margin = kind_ == Kind::hinge ? member.input(2) : nullptr,
                               .dy = backward ? member.gradient() : nullptr,
                               .dx = backward ? member.destination(0) : Destination{}});
    }
    batch.device().submit(command);
  }

  Kind kind_;
};

class LogSumExp final : public RowWise {
 public:
  LogSumExp() : RowWise("logsumexp", Kind::logsumexp, {"keep_axis"}) {}

  Type infer(Signature& signature) const override {
    RowWise::infer(signature);
    return row_shape(signature, signature.attributes[0]);
  }
};

// Takes scores, and a label for each row or one for all.
class Labelled : public RowWise {
 public:
  using RowWise::RowWise;

  DType operand_dtype(size_t slot, DType given, DType) const override {
    if (slot == 1 && given == DType::float32) {
      fail(Fault::type, "expected integer labels, got float32");
    }
    return slot == 1 ? DType::int64 : DType::float32;
  }

 protected:
  static void check_labels(Signature& signature) {
    const Shape &scores = signature.shape(0), wanted = row_shape(signature, false);
    if (signature.shape(1).rank() > 0 && signature.shape(1) != wanted) {
      fail(Fault::value, "expected labels of shape ", wanted, " for scores of shape ", scores,
           ", got ", signature.shape(1));
    }
    signature.indices = {size_t(scores.back()), false};
  }
};

class CrossEntropy final : public Labelled {
 public:
  enum Attribute { keep_axis, one_row };

  CrossEntropy() : Labelled("cross_entropy", Kind::cross_entropy, {"keep_axis", "one_row"}) {}

  Type infer(Signature& signature) const override {
    const Shape scores = RowWise::infer(signature).shape;
    if (signature.attributes[one_row] && row_shape(signature, false) != Shape{1}) {
      fail(Fault::value, "expected one vector of scores, got shape ", scores);
    }
    check_labels(signature);
    return row_shape(signature, signature.attributes[keep_axis]);
  }
};

// Its third operand is the margin, which gets no gradient. The result keeps the last axis.
class Hinge final : public Labelled {
 public:
  Hinge() : Labelled("hinge", Kind::hinge) {}

  Type infer(Signature& signature) const override {
    RowWise::infer(signature);
    check_labels(signature);
    if (signature.size(2) != 1) fail(Fault::value, "expected one margin, got ", signature.shape(2));
    return row_shape(signature, true);
  }
};

// A layer norm or an RMS norm. `eps` is added to each row's variance, and the bias is optional.
class LayerNorm final : public Primitive {
 public:
  enum Slot { x, gain, eps, bias };

  LayerNorm(std::string name, Kind kind) : Primitive(std::move(name)), kind_(kind) {}

  Type infer(Signature& signature) const override {
    signature.expect_operands(3, 4);
    const Shape &shape = signature.shape(x), &row = signature.shape(gain);
    if (row.rank() != 1) fail(Fault::value, "expected a vector of weights, got shape ", row);
    if (shape.rank() == 0 || shape.back() != row[0]) {
      fail(Fault::value, "expected a last axis of ", row[0], ", got shape ", shape);
    }
    if (signature.size(eps) != 1)
      fail(Fault::value, "expected one eps, got ", signature.shape(eps));
    if (has_bias(signature) && signature.shape(bias) != row) {
      fail(Fault::value, "expected a bias of shape ", row, ", got ", signature.shape(bias));
    }
    const size_t rows = shape.first(shape.rank() - 1).size();
    signature.set_plan(rows);
    signature.saved = Normalize::saved_per_row * rows;
    signature.work = 1 + 32 * signature.size(x);
    return shape;
  }

  void forward(Batch& batch) const override {
    Normalize& command = new_command<Normalize>();
    command.kind = kind_, command.backward = false;
    for (const Member member : batch) command.items.push_back(item_of(member));
    batch.device().submit(command);
  }

  void backward(Batch& batch) const override {
    Normalize& command = new_command<Normalize>();
    command.kind = kind_, command.backward = true;
    for (const Member member : batch) {
      Normalize::Item& item = *command.items.extend(1) = item_of(member);
      item.dy = member.gradient(), item.dx = member.destination(x);
      if (member.needs_gradient(gain))
        item.gain_terms = batch.temporary(terms_of(item) * item.width);
    }
    batch.device().submit(command);
    for (Slot slot : {gain, bias}) {
      Sum& sum = new_command<Sum>();
      const Normalize::Item* item = command.items.data();
      for (const Member member : batch) add_terms(sum, member, slot, *item++);
      if (!sum.items.empty()) batch.device().submit(sum);
    }
  }

 private:
  static bool has_bias(const Signature& signature) { return signature.operands.size() > bias; }
  static size_t terms_of(const Normalize::Item& item) {
    return (item.rows + Normalize::rows_per_gain_term - 1) / Normalize::rows_per_gain_term;
  }

  static Normalize::Item item_of(const Member& member) {
    const Signature& signature = member.signature;
    return {.rows = signature.plan<size_t>(),
            .width = signature.size(gain),
            .x = member.input(x),
            .y = member.output(),
            .saved = member.output() + signature.result->size,
            .extra = member.input<std::byte>(eps),
            .gain = member.input(gain),
            .bias = has_bias(signature) ? member.input(bias) : nullptr};
  }

  // Neighbours that share their weights make one sum.
  static void add_terms(Sum& sum, const Member& member, Slot slot, const Normalize::Item& item) {
    const Destination to =
        slot == gain || has_bias(member.signature) ? member.destination(slot) : Destination{};
    if (!to.data) return;
    if (sum.items.empty() || sum.items.back().total.data != to.data ||
        sum.items.back().width != item.width) {
      sum.items.push_back({to, item.width, 0});
    }
    const size_t count = slot == gain ? terms_of(item) : item.rows;
    const float* first = slot == gain ? item.gain_terms : item.dy;
    for (size_t at = 0; at < count; ++at) sum.terms.push_back(first + at * item.width);
    sum.items.back().count += count;
  }

  Kind kind_;
};

}  // namespace

Primitives normalization_primitives() {
  return {std::make_shared<RowWise>("softmax", Kind::softmax),
          std::make_shared<RowWise>("log_softmax", Kind::log_softmax),
          std::make_shared<LogSumExp>(),
          std::make_shared<CrossEntropy>(),
          std::make_shared<Hinge>(),
          std::make_shared<LayerNorm>("layer_norm", Kind::layer_norm),
          std::make_shared<LayerNorm>("rms_norm", Kind::rms_norm)};
}

}  // namespace plait
