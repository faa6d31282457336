// A graph as it was recorded, in plain Python values, for the pictures and the NumPy oracle.
#pragma once

#include <map>

#include "bindings/graph.h"

namespace plait {

// Gives (leaves, batches), with each leaf's value.
nb::tuple export_graph(Graph& graph);
// The same, with each leaf's shape in place of a value that the graph may no longer have.
nb::tuple export_outline(Graph& graph);
// For each primitive, how many nodes and how many batches it has.
std::map<std::string, std::pair<size_t, size_t>> tally(Graph& graph);

}  // namespace plait
