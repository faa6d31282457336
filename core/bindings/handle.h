// The object behind a Tensor and a DyNet Expression. One is made for every node, so it is
// written on CPython's own API: no wrapper, no registry, no garbage collector's header.
#pragma once

#include <variant>

#include "bindings/history.h"

namespace plait {

struct Handle {
  struct InGraph : Graph::Place {
    nb::object owner;
    Graph* graph;
    Views::Id view;
  };
  struct Constant : std::shared_ptr<Array> {
    Constant(std::shared_ptr<Array> array, std::shared_ptr<History> history = nullptr)
        : shared_ptr(std::move(array)), history(std::move(history)) {}

    std::shared_ptr<History> history;  // If it was computed from parameters.
    int64_t serial = ++count;
    static inline std::atomic<int64_t> count{0};
  };
  using Parameter = std::shared_ptr<Weights>;
  using Target = std::variant<InGraph, Constant, Parameter>;

  // These check what they are given.
  static Handle& of(nb::handle object);
  static PyTypeObject* checked_class(nb::handle candidate);
  static Handle* or_null(nb::handle object) {
    return is_light(Py_TYPE(object.ptr())) || is_handle(object)
               ? reinterpret_cast<Handle*>(object.ptr())
               : nullptr;
  }

  // `target` is any of the kinds of Target.
  static nb::object make(PyTypeObject* type, auto target) {
    Handle* handle = allocate(type);
    std::construct_at(&handle->target, std::move(target));
    return nb::steal(&handle->header);
  }
  // A new tensor of the graph's, which counts it. It needs a Use.
  [[gnu::always_inline]] static PyObject* make(PyTypeObject* type, nb::handle owner, Graph& graph,
                                               const Tape::Input& input) {
    Handle* handle = allocate(type);
    InGraph& place =
        *std::get_if<InGraph>(std::construct_at(&handle->target, std::in_place_type<InGraph>));
    static_cast<Operand&>(place.ref) = std::bit_cast<Operand>(input.place);
    place.ref.type = input.type, place.shift = graph.shift_of(NodeId(input.place));
    ++input.node->handles;
    std::construct_at(&place.owner, nb::borrow(owner)), place.graph = &graph;
    return &handle->header;
  }
  static void deallocate(PyObject* self);
  // Whether the class is one from `lighten_class`.
  static bool is_light(const PyTypeObject* type) { return type->tp_dealloc == deallocate; }

  const InGraph* in_graph() const { return std::get_if<InGraph>(&target); }
  const Constant& constant() const;
  const Parameter& parameter() const;
  const Type& type() const;
  // The same, for a caller whose result does not depend on the lengths of the axes.
  const Type& type_but_lengths() const;
  // The tensor as an operand on the graph's tape. It needs a Use.
  [[gnu::always_inline]] Tape::Input input_in(Graph& graph, bool by_rows) const {
    if (const InGraph* place = in_graph()) return graph.tape().input(graph.find(*place));
    if (const auto* weights = std::get_if<Parameter>(&target)) {
      const auto& [place, type, node, word] =
          graph.parameter(&header, *weights, by_rows, (*weights)->requires_grad);
      return {place, type, node, word};
    }
    return graph.tape().input(constant_in(graph));
  }
  Ref operand_in(Graph& graph, bool by_rows) const { return input_in(graph, by_rows).ref(); }
  Views::Id view() const { return in_graph() ? in_graph()->view : 0; }
  // Null unless it is a constant that was computed from parameters.
  History* history() const {
    const auto* array = std::get_if<Constant>(&target);
    return array ? array->history.get() : nullptr;
  }
  Device& device() const;
  // On the host: a private copy if it is in a graph or on a GPU, and otherwise the stored elements
  // themselves.
  std::shared_ptr<Array> value() const;
  // The elements of a constant or a parameter, on their own device.
  std::shared_ptr<Array> stored() const;
  // Converts the elements to T, with no copy between.
  template <class T>
  void read_into(T* elements) const {
    const auto convert = [](const Type& type, const std::byte* from, void* to) {
      with_dtype(type.dtype, [&]<class Stored>(Stored) {
        std::copy_n(reinterpret_cast<const Stored*>(from), type.size, static_cast<T*>(to));
      });
    };
    read_with(convert, elements);
  }
  void read_with(Graph::Conversion convert, void* to) const;

  PyObject header;
  Target target;

 private:
  static bool is_handle(nb::handle object);
  Ref constant_in(Graph& graph) const;
  // These two leave the target to be constructed.
  static Handle* allocate_afresh(PyTypeObject* type);
  [[gnu::always_inline]] static Handle* allocate(PyTypeObject* type) {
    if (spare_count == 0 || !is_light(type)) return allocate_afresh(type);
    PyObject* object = spare[--spare_count];
    Py_SET_TYPE(object, type), Py_SET_REFCNT(object, 1);
    Py_INCREF(type);
    return reinterpret_cast<Handle*>(object);
  }

  // The memory of a few light handles, since most die just before the next is made. It needs the
  // GIL.
#if defined(Py_GIL_DISABLED) || defined(Py_REF_DEBUG) || defined(__SANITIZE_ADDRESS__)
  static constexpr size_t most_spare = 0;
#else
  static constexpr size_t most_spare = 256;
#endif
  static inline PyObject* spare[most_spare + 1];
  static inline size_t spare_count = 0;
};

// A class with the attributes of `model`, a Python subclass of Handle, and Handle's light
// instances.
nb::object lighten_class(nb::handle model);

void bind_handle(nb::module_& module);

}  // namespace plait
