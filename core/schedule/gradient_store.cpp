#include "schedule/gradient_store.h"

#include "base/error.h"

namespace plait {

GradientStore::GradientStore(const Tape& tape, std::shared_ptr<Pool> pool)
    : tape_(tape), arena_(std::move(pool)), of_node_(tape.size(), nullptr) {}

Sink GradientStore::first_sink(Operand operand, size_t count) {
  const Node& node = tape_[operand.node];
  if (!node.needs_gradient) return {};
  float* gradient = node.kind == Node::Kind::weights ? allocate_dense(node) : allocate(node.size);
  of_node_[operand.node] = gradient;
  if (count == node.size) return {gradient, true};
  std::fill_n(gradient, node.size, 0.0f);
  return {gradient + operand.offset, false};
}

float* GradientStore::allocate_dense(const Node& leaf) {
  auto values = std::make_shared<Array>(*tape_.sources()[leaf.source].leaf.type);
  dense_.push_back({leaf.source, nullptr, values, 0});
  return values->data();
}

Sink GradientStore::row_sink(const Node& table, int64_t row, size_t width) {
  Rows& rows = tables_[table.source];
  if (rows.gradients.empty()) rows.width = width;
  if (rows.width != width) fail(Fault::value, "expected one table to have one width of row");
  const uint64_t hash = hash_step(0, uint64_t(row));
  const uint32_t known =
      rows.index.find(hash, [&](uint32_t index) { return rows.gradients[index].first == row; });
  if (known != HashIndex::absent) return {rows.gradients[known].second, false};
  rows.gradients.emplace_back(row, allocate(width));
  rows.index.insert(hash, uint32_t(rows.gradients.size() - 1));
  return {rows.gradients.back().second, true};
}

std::vector<Gradient> GradientStore::collect() {
  const auto& sources = tape_.sources();
  std::vector<Gradient> all = std::move(dense_);
  std::unordered_map<const Weights*, float*> whole;
  for (const Gradient& gradient : all) {
    if (!tables_.empty()) whole[sources[gradient.source].weights.get()] = gradient.values->data();
  }
  for (auto& [source, rows] : tables_) {
    if (const auto both = whole.find(sources[source].weights.get()); both != whole.end()) {
      for (const auto& [row, gradient] : rows.gradients) {
        kernels().pour(gradient, {both->second + row * rows.width, false}, rows.width);
      }
      continue;
    }
    std::ranges::sort(rows.gradients);
    const auto count = int64_t(rows.gradients.size());
    const auto numbers = std::make_shared<Array>(Type({count}, DType::int64));
    const auto values = std::make_shared<Array>(Type({count, int64_t(rows.width)}));
    for (int64_t i = 0; i < count; ++i) {
      numbers->data<int64_t>()[i] = rows.gradients[i].first;
      std::copy_n(rows.gradients[i].second, rows.width, values->data() + i * rows.width);
    }
    all.push_back({source, numbers, values, 0});
  }
  std::ranges::sort(all, {}, &Gradient::source);
  for (Gradient& gradient : all) {
    gradient.sum_squares =
        kernels().sum_squares(gradient.values->data(), gradient.values->type.size);
  }
  return all;
}

}  // namespace plait
