#include "graph/gradient_store.h"

#include "base/error.h"

namespace plait {

GradientStore::~GradientStore() {
  for (Node* leaf : leaves_) leaf->gradient = nullptr;
  if (recycled_ == computed_.size()) return;
  for (Node* node : computed_) node->gradient = nullptr;
}

Destination GradientStore::first_destination(Node& node, size_t offset, size_t count) {
  (node.signature ? computed_ : leaves_).push_back(&node);
  Device& device = tape_.device_of(node);
  if (node.kind == Node::Kind::weights) {
    const Type& type = *tape_.sources()[node.source].leaf.type;
    dense_.push_back({node.source, nullptr, std::make_shared<Array>(type, device), 0});
    node.gradient = dense_.back().values->data();
  } else {
    node.gradient = allocate(device, node.size);
  }
  if (count == node.size) return {node.gradient, true};
  device.zero(node.gradient, node.size * sizeof(float));
  return {node.gradient + offset, false};
}

Destination GradientStore::row_destination(const Node& table, int64_t row, size_t width) {
  TableRows& rows = tables_[table.source];
  if (rows.gradients.empty()) rows.width = width;
  if (rows.width != width) fail(Fault::value, "expected one table to have one width of row");
  const uint64_t hash = hash_step(0, uint64_t(row));
  const uint32_t known =
      rows.index.find(hash, [&](uint32_t index) { return rows.gradients[index].first == row; });
  if (known != HashIndex::absent) return {rows.gradients[known].second, false};
  rows.gradients.emplace_back(row, allocate(tape_.device_of(table), width));
  rows.index.insert(hash, uint32_t(rows.gradients.size() - 1));
  return {rows.gradients.back().second, true};
}

Gradient GradientStore::gather_rows(uint32_t source, TableRows& rows, Copy& copy) {
  std::ranges::sort(rows.gradients);
  const auto count = int64_t(rows.gradients.size());
  const auto values = std::make_shared<Array>(Type({count, int64_t(rows.width)}),
                                              *tape_.sources()[source].leaf.type->device);
  std::vector<int64_t> numbers;
  numbers.reserve(count);
  for (const auto& [row, gradient] : rows.gradients) {
    copy.add_run(gradient, values->data() + numbers.size() * rows.width, rows.width);
    numbers.push_back(row);
  }
  return {source, Array::from_host({{count}, DType::int64}, numbers.data()), values, 0};
}

std::vector<Gradient> GradientStore::collect() {
  const auto& sources = tape_.sources();
  // A parameter that has several leaves gets one gradient: the first that is whole takes the rest.
  std::unordered_map<const Weights*, const Array*> whole;
  const auto whole_for = [&](uint32_t source) -> float* {
    const auto found = whole.find(sources[source].weights.get());
    if (found == whole.end()) return nullptr;
    if (&found->second->device == sources[source].leaf.type->device) return found->second->data();
    fail(Fault::state, "a parameter was moved to another device while this graph was using it");
  };
  std::vector<Gradient> all;
  all.reserve(dense_.size() + tables_.size());
  for (const Gradient& gradient : dense_) {
    if (float* total = whole_for(gradient.source)) {
      Copy& copy = new_command<Copy>();
      copy.add_run(gradient.values->data(), Destination{total}, gradient.values->type.size);
      gradient.values->device.submit(copy);
      continue;
    }
    if (!tables_.empty() || tape_.has_old_weights()) {
      whole[sources[gradient.source].weights.get()] = gradient.values.get();
    }
    all.push_back(gradient);
  }
  for (auto& [source, rows] : tables_) {
    Copy& copy = new_command<Copy>();
    if (float* total = whole_for(source)) {
      for (const auto& [row, gradient] : rows.gradients) {
        copy.add_run(gradient, Destination{total + row * rows.width}, rows.width);
      }
    } else {
      all.push_back(gather_rows(source, rows, copy));
    }
    sources[source].leaf.type->device->submit(copy);
  }

  std::ranges::sort(all, {}, &Gradient::source);
  std::map<Device*, std::vector<Gradient*>> by_device;
  for (Gradient& gradient : all) by_device[&gradient.values->device].push_back(&gradient);
  for (const auto& [device, gradients] : by_device) {
    SumSquares squares;
    for (const Gradient* gradient : gradients) {
      squares.items.push_back({gradient->values->data(), gradient->values->type.size});
    }
    const std::vector<double> sums = device->measure(squares);
    for (size_t at = 0; at < sums.size(); ++at) gradients[at]->sum_squares = sums[at];
  }
  return all;
}

}  // namespace plait
