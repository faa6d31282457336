#pragma once

#include <string_view>

#include "graph/primitive.h"

namespace plait {

using Primitives = std::vector<std::shared_ptr<const Primitive>>;

// One for each family in this folder.
Primitives attention_primitives();
Primitives elementwise_primitives();
Primitives indexing_primitives();
Primitives joining_primitives();
Primitives layout_primitives();
Primitives linear_cross_entropy_primitives();
Primitives lstm_primitives();
Primitives normalization_primitives();
Primitives ordering_primitives();
Primitives product_primitives();
Primitives reduction_primitives();

std::vector<std::string> primitive_names();
const std::shared_ptr<const Primitive>& find_primitive(std::string_view name);

}  // namespace plait
