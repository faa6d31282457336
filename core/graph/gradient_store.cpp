#include "graph/gradient_store.h"

#include "base/error.h"
#include "graph/trace.h"
#include "values/factors.h"

namespace plait {
namespace {

// One command for each run of gradients on one device, since each command is waited for.
void measure(std::span<Gradient> gradients) {
  while (!gradients.empty()) {
    Device& device = gradients[0].values->device;
    SmallVector<SumSquares::Item> items;
    size_t run = 0;
    for (Gradient& gradient : gradients) {
      if (&gradient.values->device != &device) break;
      ++run;
      const auto factors = gradient.values->factors();
      if (const auto squares = factors ? factors->sum_squares() : std::nullopt) {
        gradient.sum_squares = *squares;
        continue;
      }
      items.push_back({gradient.values->data(), gradient.values->type.size, &gradient.sum_squares});
    }
    device.measure({items});
    gradients = gradients.subspan(run);
  }
}

}  // namespace

GradientStore::~GradientStore() {
  take_back();
  const auto give_back = [&](Device& device, float* gradient, size_t count) {
    if (gradient) arenas.on(&device).recycle(gradient, count * sizeof(float));
  };
  for (const Row& row : rows_) give_back(device_of(row.source), row.gradient, row.width);
  for (Node* leaf : leaves_) {
    float* gradient = std::exchange(leaf->gradient, nullptr);
    if (leaf->kind != Node::Kind::weights) give_back(tape_.device_of(*leaf), gradient, leaf->size);
  }
}

// The usual case calls no function, and so need not save any registers.
Destination GradientStore::first_destination(Node& node) {
  Arena* arena = node.signature ? arenas.if_own(node.signature->device) : nullptr;
  std::byte* buffer = arena ? arena->try_allocate(node.size * sizeof(float)) : nullptr;
  if (!buffer) return any_first_destination(node);
  ++computed_count_;
  return {node.gradient = reinterpret_cast<float*>(buffer), true};
}

Destination GradientStore::any_first_destination(Node& node) {
  if (node.signature) {
    node.gradient = allocate(*node.signature->device, node.size);
    ++computed_count_;
    return {node.gradient, true};
  }
  if (node.kind == Node::Kind::weights && find_lent(node)) {
    take_back();
    return {node.gradient, false};
  }
  if (node.kind == Node::Kind::weights && std::erase(factored_, &node)) {
    return {node.gradient = dense_gradient(node)->data(), false};
  }
  leaves_.push_back(&node);
  Device& device = tape_.device_of(node);
  if (node.kind != Node::Kind::weights) return {node.gradient = allocate(device, node.size), true};
  const Type& type = *tape_.sources()[node.source].leaf.type;
  dense_.push_back({node.source, nullptr, std::make_shared<Array>(type, device), 0});
  return {node.gradient = dense_.back().values->data(), true};
}

// Each result of a node gets its first gradient separately. If that covers only some of the result,
// the whole result is cleared first.
Destination GradientStore::destination_of_part(Node& node, uint32_t offset, size_t count) {
  if (!node.gradient && !node.needs_gradient) return {};
  const bool is_new = !node.gradient && first_destination(node).overwrite;
  float* wanted = node.gradient + offset;
  if (!node.signature || node.signature->parts == 1) {
    return is_new ? after_zeroing(node, node.gradient, node.size, wanted) : Destination{wanted};
  }
  if (is_new) node.reached_parts = 0;
  const auto size = uint32_t(node.signature->result->size), part = offset / size;
  if (node.reached_parts >> part & 1) return {wanted};
  node.reached_parts |= 1u << part;
  if (count == size) return {wanted, true};
  return after_zeroing(node, node.gradient + size_t{part} * size, size, wanted);
}

Destination GradientStore::after_zeroing(const Node& node, float* part, size_t count,
                                         float* wanted) const {
  tape_.device_of(node).zero(part, count * sizeof(float));
  return {wanted, false};
}

GradientStore::Lent* GradientStore::find_lent(const Node& node) {
  const auto found = std::ranges::find(lent_, &node, &Lent::node);
  return found == lent_.end() ? nullptr : &*found;
}

Array* GradientStore::dense_gradient(const Node& parameter) const {
  return std::ranges::find(dense_, parameter.source, &Gradient::source)->values.get();
}

Destination GradientStore::lend(Operand operand, size_t count) {
  Node& node = tape_[operand.node];
  if (Lent* lent = find_lent(node)) {
    ++lent->uses;
    return {lent->gradient + operand.offset, false};
  }
  const Destination to = destination(node, operand.offset, count);
  lent_.push_back({&node, std::exchange(node.gradient, nullptr)});
  return to;
}

void GradientStore::start(Product& product, Device& device) {
  size_t first_row = 0, first_term = 0;
  for (Product::Group& group : product.groups) {
    const size_t count = group.right.inner, rows = group.rows, columns = group.right.columns;
    if (keeps_factors && device.is_host() && group.precision == Precision::float32 &&
        Factors::are_worth_keeping(count, rows, columns) && !product.addend[first_row]) {
      // A destination that is overwritten is the whole of a new gradient.
      const auto lent = std::ranges::find(lent_, product.out[first_row], &Lent::gradient);
      if (lent->uses == 1) {
        dense_gradient(*lent->node)
            ->set_factors(std::make_shared<Factors>(
                std::span(product.left).subspan(first_term, count),
                std::span(product.right_rows).subspan(first_term, count), rows, columns));
        factored_.push_back(lent->node);
        lent_.erase(lent);
        group.right.columns = 0;  // Nothing is left to compute.
      }
    }
    first_row += rows, first_term += count;
  }
  if (tracing) {  // A profile times each command by itself.
    finish_tasks(ticket);
    device.submit(product);
  } else {
    ticket = device.start(product, ticket);
  }
}

void GradientStore::take_back() noexcept {
  finish_tasks(ticket);
  for (const Lent& lent : lent_) lent.node->gradient = lent.gradient;
  lent_.clear();
}

Destination GradientStore::row_destination(const Node& table, int64_t number, size_t width) {
  const uint64_t hash = hash_step(uint64_t(table.source) << 32, uint64_t(number));
  const uint32_t known = row_index_.find_or_insert(hash, rows_.size(), [&](uint32_t index) {
    const Row& row = rows_[index];
    return row.number == number && row.source == table.source && row.width == width;
  });
  if (known != HashIndex::absent) return {rows_[known].gradient, false};
  rows_.push_back({table.source, uint32_t(width), number, nullptr});
  return {rows_.back().gradient = allocate(device_of(table.source), width), true};
}

Gradient GradientStore::gather(std::span<const Row> rows, Copy& copy) const {
  const auto count = int64_t(rows.size()), width = int64_t(rows[0].width);
  auto numbers = std::make_shared<Array>(Type({count}, DType::int64));
  auto values = std::make_shared<Array>(Type({count, width}), device_of(rows[0].source));
  for (int64_t at = 0; at < count; ++at) {
    if (rows[at].width != width) fail(Fault::value, "expected one table to have one width of row");
    numbers->data<int64_t>()[at] = rows[at].number;
    copy.add_run(rows[at].gradient, values->data() + at * width, width);
  }
  return {rows[0].source, std::move(numbers), std::move(values), 0};
}

std::vector<NodeId> GradientStore::reached_constants() const {
  std::vector<NodeId> ids;
  for (const Node* leaf : leaves_) {
    if (leaf->kind == Node::Kind::constant) ids.push_back(tape_.sources()[leaf->source].leaf.node);
  }
  return ids;
}

std::vector<Gradient> GradientStore::collect() {
  take_back();
  const auto& sources = tape_.sources();
  // A parameter that has several leaves gets one gradient: the first that is whole takes the rest.
  std::unordered_map<const Weights*, const Array*> whole;
  const auto whole_for = [&](uint32_t source) -> float* {
    const auto found = whole.find(sources[source].weights.get());
    if (found == whole.end()) return nullptr;
    if (&found->second->device == &device_of(source)) return found->second->data();
    fail(Fault::state, "a parameter was moved to another device while this graph was using it");
  };
  std::vector<Gradient> all;
  all.reserve(dense_.size() + std::min<size_t>(rows_.size(), 4));
  for (Gradient& gradient : dense_) {
    if (float* total = whole_for(gradient.source)) {
      Copy& copy = new_command<Copy>();
      copy.add_run(gradient.values->data(), Destination{total}, gradient.values->type.size);
      gradient.values->device.submit(copy);
      continue;
    }
    if (tape_.has_repeated_parameters())
      whole[sources[gradient.source].weights.get()] = gradient.values.get();
    all.push_back(std::move(gradient));
  }
  std::ranges::sort(rows_, [](const Row& a, const Row& b) {
    return a.source != b.source ? a.source < b.source : a.number < b.number;
  });
  for (auto first = rows_.begin(), end = first; first != rows_.end(); first = end) {
    end = std::ranges::upper_bound(first, rows_.end(), first->source, {}, &Row::source);
    Copy& copy = new_command<Copy>();
    if (float* total = whole_for(first->source)) {
      for (const Row& row : std::span(first, end)) {
        copy.add_run(row.gradient, Destination{total + row.number * row.width}, row.width);
      }
    } else {
      all.push_back(gather({first, end}, copy));
    }
    device_of(first->source).submit(copy);
  }
  std::ranges::sort(all, {}, &Gradient::source);
  measure(all);
  return all;
}

}  // namespace plait
