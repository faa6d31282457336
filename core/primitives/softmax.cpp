// Softmax and its relatives, all along the last axis.
#include "base/error.h"
#include "base/workers.h"
#include "primitives/registry.h"
#include "schedule/batch.h"

namespace plait {
namespace {

// What an exponential costs, in multiply-adds.
constexpr size_t exp_work = 16;

// The signature's first operand, as rows.
struct Rows {
  explicit Rows(const Signature& signature) {
    const Shape& shape = signature.shape(0);
    if (shape.rank() == 0 || shape.back() == 0) {
      fail(Fault::value, "expected scores along a last axis, got shape ", shape);
    }
    width = size_t(shape.back());
    count = signature.size(0) / width;
  }

  // The type of one number a row.
  static Type reduced(const Signature& signature, bool keep_axis) {
    const Shape& shape = signature.shape(0);
    return shape.first(shape.rank() - 1) + (keep_axis ? Shape{1} : Shape{});
  }

  size_t width, count;
};

// Calls visit(member, row), on several threads if that pays.
void forward_rows(const Batch& batch, auto visit) {
  const size_t rows = batch.signature.plan<Rows>().count;
  const size_t work = batch.size() * batch.signature.size(0) * exp_work;
  share_range(batch.size() * rows, work, [&](size_t begin, size_t end) {
    for (size_t at = begin; at < end; ++at) rows == 1 ? visit(at, 0) : visit(at / rows, at % rows);
  });
}

// Calls visit(member, row, that row's sink).
void backward_rows(const Batch& batch, auto visit) {
  const auto [width, count] = batch.signature.plan<Rows>();
  for (size_t i = 0; i < batch.size(); ++i) {
    const Sink sink = batch.sink(i, 0);
    for (size_t row = 0; row < count; ++row)
      visit(i, row, Sink{sink.data + row * width, sink.fresh});
  }
}

class Softmax final : public Primitive {
 public:
  Softmax(std::string name, bool log) : Primitive(std::move(name)), log_(log) {}

  Type infer(Signature& signature) const override {
    signature.expect(1, 1, 0);
    signature.set_plan(Rows(signature));
    return signature.shape(0);
  }

  void forward(Batch& batch) const override {
    const size_t width = batch.signature.plan<Rows>().width;
    const auto kernel = log_ ? kernels().log_softmax : kernels().softmax;
    forward_rows(batch, [&](size_t i, size_t row) {
      kernel(batch.input(i, 0) + row * width, batch.output(i) + row * width, width);
    });
  }

  void backward(Batch& batch) const override {
    const size_t width = batch.signature.plan<Rows>().width;
    backward_rows(batch, [&](size_t i, size_t row, Sink dx) {
      const float *y = batch.output(i) + row * width, *dy = batch.gradient(i) + row * width;
      if (!log_) return kernels().softmax_backward(y, dy, dx, width);
      kernels().pour(dy, dx, width);
      kernels().pour_exp(y, 0, -float(kernels().sum(dy, width)), {dx.data}, width);
    });
  }

 private:
  bool log_;
};

// Its attribute says whether the last axis stays, with length 1.
class LogSumExp final : public Primitive {
 public:
  LogSumExp() : Primitive("logsumexp") {}

  Type infer(Signature& signature) const override {
    signature.expect(1, 1, 1);
    signature.set_plan(Rows(signature));
    return Rows::reduced(signature, signature.attributes[0]);
  }

  void forward(Batch& batch) const override {
    const size_t width = batch.signature.plan<Rows>().width;
    forward_rows(batch, [&](size_t i, size_t row) {
      batch.output(i)[row] = kernels().logsumexp(batch.input(i, 0) + row * width, width);
    });
  }

  void backward(Batch& batch) const override {
    const size_t width = batch.signature.plan<Rows>().width;
    backward_rows(batch, [&](size_t i, size_t row, Sink dx) {
      kernels().pour_exp(batch.input(i, 0) + row * width, batch.output(i)[row],
                         batch.gradient(i)[row], dx, width);
    });
  }
};

// Takes scores, and a label for each row or one for all. Its attribute is as for logsumexp,
// or 2 to keep the axis and to take only one row, as DyNet's pickneglogsoftmax does.
class CrossEntropy final : public Primitive {
 public:
  CrossEntropy() : Primitive("cross_entropy") {}

  DType operand_dtype(size_t slot, DType given, DType) const override {
    if (slot == 1 && given == DType::float32)
      fail(Fault::type, "expected integer labels, got float32");
    return slot == 1 ? DType::int64 : DType::float32;
  }

  Type infer(Signature& signature) const override {
    signature.expect(2, 2, 1);
    const Rows rows(signature);
    if (signature.attributes[0] == 2 && signature.shape(0) != Shape{1, int64_t(rows.width)}) {
      fail(Fault::value, "expected one vector of scores, got shape ", signature.shape(0));
    }
    const Shape wanted = Rows::reduced(signature, false).shape;
    if (signature.shape(1).rank() > 0 && signature.shape(1) != wanted) {
      fail(Fault::value, "expected labels of shape ", wanted, " for scores of shape ",
           signature.shape(0), ", got ", signature.shape(1));
    }
    signature.set_plan(rows);
    signature.index_bounds = {0, int64_t(rows.width)};
    signature.scratch = rows.count;  // Each row's logsumexp.
    return Rows::reduced(signature, signature.attributes[0]);
  }

  void forward(Batch& batch) const override {
    const Rows rows = batch.signature.plan<Rows>();
    forward_rows(batch, [&](size_t i, size_t row) {
      const float* scores = batch.input(i, 0) + row * rows.width;
      const float normaliser = kernels().logsumexp(scores, rows.width);
      batch.output(i)[rows.count + row] = normaliser;
      batch.output(i)[row] = normaliser - scores[label(batch, i, row)];
    });
  }

  void backward(Batch& batch) const override {
    const Rows rows = batch.signature.plan<Rows>();
    backward_rows(batch, [&](size_t i, size_t row, Sink dx) {
      const float dy = batch.gradient(i)[row], normaliser = batch.output(i)[rows.count + row];
      kernels().pour_exp(batch.input(i, 0) + row * rows.width, normaliser, dy, dx, rows.width);
      dx.data[label(batch, i, row)] -= dy;
    });
  }

 private:
  static int64_t label(const Batch& batch, size_t i, size_t row) {
    return batch.input<int64_t>(i, 1)[batch.signature.size(1) == 1 ? 0 : row];
  }
};

}  // namespace

Primitives softmax_primitives() {
  return {std::make_shared<Softmax>("softmax", false),
          std::make_shared<Softmax>("log_softmax", true), std::make_shared<LogSumExp>(),
          std::make_shared<CrossEntropy>()};
}

}  // namespace plait
