#include "ops/registry.h"

#include <map>

#include "base/error.h"
#include "base/process.h"
#include "graph/transfer.h"

namespace plait {
namespace {

struct Registry : std::map<std::string, std::shared_ptr<const Primitive>, std::less<>> {
  Registry() {
    for (auto family : {attention_primitives, elementwise_primitives, indexing_primitives,
                        joining_primitives, layout_primitives, linear_cross_entropy_primitives,
                        lstm_primitives, normalization_primitives, ordering_primitives,
                        product_primitives, reduction_primitives}) {
      for (const auto& primitive : family()) emplace(primitive->name, primitive);
    }
    emplace(transfer_primitive()->name, transfer_primitive());
  }
};

}  // namespace

std::vector<std::string> primitive_names() {
  std::vector<std::string> names;
  for (const auto& entry : immortal<Registry>()) names.push_back(entry.first);
  return names;
}

const std::shared_ptr<const Primitive>& find_primitive(std::string_view name) {
  const Registry& registry = immortal<Registry>();
  const auto found = registry.find(name);
  if (found == registry.end()) fail(Fault::value, "expected a primitive's name, got '", name, "'");
  return found->second;
}

}  // namespace plait
