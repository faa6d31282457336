// The parameter server's tables, on NumPy arrays that are never copied.
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cmath>

#include "bindings/module/bind.h"
#include "tables/row_store.h"

namespace plait::tables {
namespace {

template <class T, class... Shape>
using Numpy = nb::ndarray<T, nb::c_contig, nb::device::cpu, Shape...>;

template <class T>
std::span<T> elements(const Numpy<T>& array) {
  return {array.data(), array.size()};
}

// For less work than this, releasing the interpreter costs more than it gains.
bool is_large(size_t size) { return size >= 1 << 14; }

// It is finite exactly when every element is.
double euclidean_norm(Numpy<const float> values) {
  WithoutPython outside(is_large(values.size()));
  FlushDenormals flush;
  return std::sqrt(kernels().sum_squares(values.data(), values.size()));
}

void update_dense(const std::string& rule, const Coefficients& coefficients,
                  Numpy<float, nb::ndim<2>> weights, const std::vector<Numpy<float>>& state,
                  std::optional<Numpy<const uint32_t>> rows, Numpy<const float> gradients) {
  DenseBlock block{rule_named(rule), weights.shape(0), weights.shape(1), {weights.data()}};
  expect_size(block.rule.states, state.size());
  for (const auto& array : state) {
    expect_size(weights.size(), array.size());
    block.arrays.push_back(array.data());
  }
  WithoutPython outside(is_large(gradients.size()));
  if (rows) {
    block.update(coefficients, elements(*rows), elements(gradients));
  } else {
    block.update(coefficients, elements(gradients));
  }
}

// An id costs about a cache miss.
bool are_many(const Numpy<const int64_t>& ids) { return is_large(64 * ids.size()); }

void insert(RowStore& store, Numpy<const int64_t> ids) {
  WithoutPython outside(are_many(ids));
  store.insert(elements(ids));
}

void erase(RowStore& store, Numpy<const int64_t> ids) {
  WithoutPython outside(are_many(ids));
  store.erase(elements(ids));
}

void contains(const RowStore& store, Numpy<const int64_t> ids, Numpy<bool> found) {
  WithoutPython outside(are_many(ids));
  store.contains(elements(ids), elements(found));
}

void list(const RowStore& store, Numpy<int64_t> ids) {
  WithoutPython outside(is_large(ids.size()));
  store.list(elements(ids));
}

size_t read(const RowStore& store, Numpy<const int64_t> ids, Numpy<float> rows) {
  WithoutPython outside(is_large(rows.size()));
  return store.read(elements(ids), elements(rows));
}

void update(RowStore& store, const Coefficients& coefficients, Numpy<const int64_t> ids,
            Numpy<const float> gradients) {
  WithoutPython outside(is_large(gradients.size()));
  store.update(coefficients, elements(ids), elements(gradients));
}

void assign(RowStore& store, Numpy<const int64_t> ids, Numpy<const float> rows) {
  WithoutPython outside(is_large(rows.size()));
  store.assign(elements(ids), elements(rows));
}

void dump(const RowStore& store, Numpy<const int64_t> ids, Numpy<float> records) {
  WithoutPython outside(is_large(records.size()));
  store.dump(elements(ids), elements(records));
}

void load(RowStore& store, Numpy<const int64_t> ids, Numpy<const float> records) {
  WithoutPython outside(is_large(records.size()));
  store.load(elements(ids), elements(records));
}

}  // namespace
}  // namespace plait::tables

namespace plait {

void bind_tables(nb::module_& module) {
  using tables::RowStore;
  // A converted copy would take the writes that were meant for the array.
  const auto exact = nb::arg().noconvert();
  module.def("euclidean_norm", tables::euclidean_norm);
  module.def("apply_rule", tables::update_dense, nb::arg(), nb::arg(), exact, exact,
             nb::arg().noconvert().none(), exact);
  nb::class_<RowStore>(module, "RowStore")
      .def(nb::init<const std::string&, uint32_t, uint64_t, float, std::optional<size_t>>(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("__len__", &RowStore::size)
      .def_prop_ro("bytes", &RowStore::bytes)
      .def_prop_ro("peak", &RowStore::peak)
      .def("reserve", &RowStore::reserve)
      .def("insert", tables::insert, exact)
      .def("erase", tables::erase, exact)
      .def("contains", tables::contains, exact, exact)
      .def("list", tables::list, exact)
      .def("assign", tables::assign, exact, exact)
      .def("read", tables::read, exact, exact)
      .def("update", tables::update, nb::arg(), exact, exact)
      .def("dump", tables::dump, exact, exact)
      .def("load", tables::load, exact, exact);
}

}  // namespace plait
