// Graphs that span devices: where each operation runs, and the copies between them.
#include "graph/transfer.h"

#include "base/error.h"
#include "base/process.h"
#include "graph/batch.h"

namespace plait {
namespace {

// Brings runs of one device's memory to the host, end to end, with at most one wait.
class Download {
 public:
  Download(Device& device, DType dtype) : device_(device) { copy_.dtype = dtype; }

  void add(const void* from, size_t count) {
    copy_.add_run(from, nullptr, count);
    count_ += count;
  }

  // The bytes last as long as this object, and until the thread's next read.
  const std::byte* finish() {
    joined_.emplace(Type({int64_t(count_)}, copy_.dtype), device_);
    std::byte* next = joined_->data<std::byte>();
    for (Copy::Block& block : copy_.blocks) {
      block.to = next;
      next += block.width * item_size(copy_.dtype);
    }
    device_.submit(copy_);
    return device_.read(joined_->data(), joined_->type.bytes());
  }

 private:
  Device& device_;
  Copy copy_;
  size_t count_ = 0;
  std::optional<Array> joined_;
};

class Transfer final : public Primitive {
 public:
  Transfer() : Primitive("to_device", {"device"}) {}

  DType operand_dtype(size_t, DType given, DType) const override { return given; }

  Type infer(Signature& signature) const override {
    signature.expect_operands(1, 1);
    const int64_t number = signature.attributes[0];
    signature.device = find_device(size_t(number));
    if (!signature.device) fail(Fault::value, "expected an open device's number, got ", number);
    signature.is_transfer = signature.is_identity = signature.mixed_devices = true;
    // Reading from a GPU waits for it, so such copies gather for as long as they can.
    if (!signature.operands[0]->device->is_host()) signature.gain = Signature::Gain::much;
    return *signature.operands[0];
  }

  void forward(Batch& batch) const override {
    const Type& first = *batch[0].signature.operands[0];
    Download download(*first.device, first.dtype);
    const std::byte* next = nullptr;
    if (!first.device->is_host()) {
      for (const Member member : batch) download.add(member.input(0), member.signature.size(0));
      next = download.finish();
    }
    for (const Member member : batch) {
      const size_t bytes = member.signature.result->bytes();
      batch.device().upload(member.output(), next ? next : member.input<std::byte>(0), bytes);
      if (next) next += bytes;
    }
  }

  void backward(Batch& batch) const override {
    Device& source = *batch[0].signature.operands[0]->device;
    Download download(batch.device(), DType::float32);
    int64_t count = 0;
    for (const Member member : batch) {
      download.add(member.gradient(), member.signature.size(0));
      count += int64_t(member.signature.size(0));
    }
    const auto arrived = Array::from_host(Shape{count}, download.finish(), source);
    Copy& copy = new_command<Copy>();
    const float* next = arrived->data();
    for (const Member member : batch) {
      copy.add_run(next, member.destination(0), member.signature.size(0));
      next += member.signature.size(0);
    }
    source.submit(copy);
  }
};

}  // namespace

const std::shared_ptr<const Primitive>& transfer_primitive() {
  struct Holder {
    std::shared_ptr<const Primitive> primitive = std::make_shared<Transfer>();
  };
  return immortal<Holder>().primitive;
}

// A lookup runs where its table is, and narrow weights are read where they are. Other operations
// go to the first of these that they have: a parameter on a GPU, another tensor on a GPU, a result
// on the host, and the graph's own device.
Device& Tape::choose_device(std::span<const Ref> operands) const {
  if (nodes_[operands[0].node].kind == Node::Kind::table) return *operands[0].type->device;
  Device* chosen = &device;
  int best = 0;
  for (const Ref& operand : operands) {
    const Node& node = nodes_[operand.node];
    if (node.kind == Node::Kind::literal) continue;
    if (operand.type->storage != Storage::plain) return *operand.type->device;
    const int rank = operand.type->device->is_host() ? node.is_computed()
                                                     : 2 + (node.kind == Node::Kind::weights);
    if (rank > best) best = rank, chosen = operand.type->device;
  }
  return *chosen;
}

Ref Tape::move_to(Ref ref, Device& target) {
  if (ref.type->device == &target) return ref;
  if (nodes_[ref.node].kind == Node::Kind::literal) {
    return {ref, signatures.intern(ref.type->on(target))};
  }
  const int64_t number[] = {int64_t(target.number)};
  return record(transfer_primitive(), number, {&ref, 1}).first;
}

Tape::Recorded Tape::record_placed(const Signature& given, std::span<Ref> operands) {
  Device& target = given.is_transfer ? *given.device : choose_device(operands);
  if (!given.is_transfer) {
    for (Ref& operand : operands) operand = move_to(operand, target);
  } else if (operands[0].type->device == &target && nodes_[operands[0].node].is_computed()) {
    return {operands[0], 1, true};
  }
  Signature& signature = signature_for(given.primitive, given.attributes, operands);
  const NodeId node = add_or_share(signature, operands);
  const Ref result{{node, 0}, signature.result};
  // A table may stay on the host while the rows that are read from it go to the graph's device.
  const bool host_rows = target.is_host() && nodes_[operands[0].node].kind == Node::Kind::table;
  return {host_rows ? move_to(result, device) : result, uint32_t(signature.parts)};
}

Ref Tape::origin(Ref ref) const {
  const Node& node = nodes_[ref.node];
  if (!node.signature || !node.signature->is_transfer) return ref;
  const Operand input = node.operands[0];
  if (!nodes_[input.node].is_input()) return ref;
  return {{input.node, input.offset + ref.offset}, node.signature->operands[0]};
}

}  // namespace plait
