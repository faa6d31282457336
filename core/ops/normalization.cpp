// Softmax and its relatives, the hinge loss, and standardizing, all along the last axis.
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
    const bool has_extra = kind_ == Kind::cross_entropy || kind_ == Kind::standardize;
    const size_t operands = kind_ == Kind::hinge ? 3 : 1 + has_extra;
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

// Takes a tensor, and the number that is added to each row's variance.
class Standardize final : public RowWise {
 public:
  Standardize() : RowWise("standardize", Kind::standardize) {}

  Type infer(Signature& signature) const override {
    const Type result = RowWise::infer(signature);
    if (signature.size(1) != 1) fail(Fault::value, "expected one eps, got ", signature.shape(1));
    return result;
  }
};

}  // namespace

Primitives normalization_primitives() {
  return {std::make_shared<RowWise>("softmax", Kind::softmax),
          std::make_shared<RowWise>("log_softmax", Kind::log_softmax),
          std::make_shared<LogSumExp>(),
          std::make_shared<CrossEntropy>(),
          std::make_shared<Hinge>(),
          std::make_shared<Standardize>()};
}

}  // namespace plait
