// Making narrow arrays, and taking them apart to be stored.
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <bit>

#include "backend/cpu/narrow/kernels.h"
#include "base/error.h"
#include "bindings/handle.h"
#include "bindings/module/bind.h"

namespace plait {
namespace {

template <class T, size_t rank>
using Dense = nb::ndarray<T, nb::ndim<rank>, nb::c_contig, nb::device::cpu>;

// A new constant, which is only fit for `narrow_parameter` and `adopt`.
struct NarrowConstant {
  NarrowConstant(std::string_view format, size_t rows, size_t columns, NarrowMatrix::Header header)
      : array(std::make_shared<Array>(
            Type({int64_t(rows), int64_t(columns)}, DType::float32, find_narrow_format(format)))) {
    // Products read a matrix of one column as a row, which these layouts do not allow.
    if (rows < 2 || columns < 2) fail(Fault::value, "expected a matrix of at least 2 by 2");
    matrix = NarrowMatrix::start(array->data(), array->type.storage, rows, columns, header);
  }

  std::shared_ptr<Array> array;
  NarrowMatrix matrix;
};

// Gives the constant, and the number of weights that are too small for its codes to show. With
// `flipped`, the floats are those of its transpose.
nb::tuple encode_narrow(nb::handle tensor_class, std::string_view format,
                        Dense<const float, 2> floats, bool flipped, bool is_table) {
  const NarrowConstant made(format, floats.shape(flipped), floats.shape(!flipped),
                            {.transposed = is_table, .rotated = true});
  const NarrowMatrix& to = made.matrix;
  const Matrix from{flipped == is_table ? Matrix::plain : Matrix::transposed, to.rows, to.columns,
                    floats.data(), floats.shape(1)};
  const Block room = default_pool()->allocate((to.rows + NarrowMatrix::run_rows) *
                                              encoding_floats_per_row * sizeof(float));
  size_t lost;
  {
    const WithoutPython outside;
    lost = narrow_kernels(to.storage).encode(from, to, room.data<float>());
  }
  return nb::make_tuple(Handle::make(Handle::checked_class(tensor_class), made.array), lost);
}

// How many floats have each size, in quarters of an octave: the exponent and the next two bits.
std::array<size_t, 1024> count_sizes(Dense<const float, 1> floats) {
  const WithoutPython outside;
  // Neighbours are counted apart, so that one count need not wait for another.
  std::array<size_t, 1024> counts[4] = {};
  const float* values = floats.data();
  for (size_t at = 0, end = floats.size(); at < end; ++at) {
    ++counts[at % 4][std::bit_cast<uint32_t>(values[at]) >> 21 & 1023];
  }
  for (size_t size = 0; size < 1024; ++size) {
    counts[0][size] += counts[1][size] + counts[2][size] + counts[3][size];
  }
  return counts[0];
}

size_t vector_count(const NarrowMatrix& matrix) {
  return format_of(matrix.storage).is_integer ? 4 : 0;
}

size_t vector_length(const NarrowMatrix& matrix, size_t vector) {
  return vector < 2 ? matrix.rows : matrix.columns;
}

// Calls copy(in the matrix, in the parts) for each element. The parts are a row of words for each
// column, and for an integer format the scales and offsets, in the order that the matrix has them.
template <class Word, class Float>
void pair_with_parts(const NarrowMatrix& matrix, const Dense<Word, 2>& words,
                     const std::vector<Dense<Float, 1>>& vectors, auto copy) {
  const size_t depth = matrix.lines;
  bool fits = words.shape(0) == matrix.columns && words.shape(1) == depth &&
              vectors.size() == vector_count(matrix);
  for (size_t at = 0; at < vectors.size(); ++at)
    fits &= vectors[at].size() == vector_length(matrix, at);
  if (!fits) fail(Fault::value, "expected codes, scales and offsets that fit the matrix");
  const WithoutPython outside;
  for (size_t column = 0; column < matrix.columns; ++column) {
    const auto [first, stride] = matrix.column(column);
    for (size_t k = 0; k < depth; ++k) copy(first[k * stride], words.data()[column * depth + k]);
  }
  float* const own[] = {matrix.row_scales, matrix.row_offsets, matrix.column_scales,
                        matrix.column_offsets};
  for (size_t at = 0; at < vectors.size(); ++at) {
    for (size_t k = 0; k < vector_length(matrix, at); ++k) copy(own[at][k], vectors[at].data()[k]);
  }
}

nb::object narrow_from_parts(nb::handle tensor_class, std::string_view format,
                             std::array<size_t, 2> shape, bool transposed, bool rotated,
                             Dense<const uint32_t, 2> words,
                             const std::vector<Dense<const float, 1>>& vectors) {
  const NarrowConstant made(format, shape[0], shape[1], {transposed, rotated});
  pair_with_parts(made.matrix, words, vectors, [](auto& own, auto given) { own = given; });
  return Handle::make(Handle::checked_class(tensor_class), made.array);
}

template <class T, class... Lengths>
auto new_numpy_array(const char* dtype, Lengths... lengths) {
  const nb::object array =
      nb::module_::import_("numpy").attr("empty")(nb::make_tuple(lengths...), dtype);
  return std::pair(array, nb::cast<Dense<T, sizeof...(lengths)>>(array));
}

// Gives what `narrow_from_parts` takes after the shape.
nb::tuple narrow_parts(nb::handle parameter) {
  const std::shared_ptr<Array> array =
      on_device(Handle::of(parameter).parameter()->current(), host());
  const Type& type = array->type;
  if (type.storage == Storage::plain) fail(Fault::value, "expected narrow weights");
  const auto matrix = NarrowMatrix::of(array->data(), type.storage, type.shape[0], type.shape[1]);
  const auto [listed_words, words] =
      new_numpy_array<uint32_t>("uint32", matrix.columns, matrix.lines);
  nb::list listed_vectors;
  std::vector<Dense<float, 1>> vectors;
  for (size_t at = 0; at < vector_count(matrix); ++at) {
    const auto [listed, vector] = new_numpy_array<float>("float32", vector_length(matrix, at));
    listed_vectors.append(listed), vectors.push_back(vector);
  }
  pair_with_parts(matrix, words, vectors, [](auto own, auto& wanted) { wanted = own; });
  return nb::make_tuple(matrix.header.transposed, matrix.header.rotated, listed_words,
                        listed_vectors);
}

nb::object narrow_parameter(nb::handle tensor_class, nb::handle constant) {
  const auto weights = std::make_shared<Weights>(Handle::of(constant).constant());
  weights->requires_grad = false;
  return Handle::make(Handle::checked_class(tensor_class), weights);
}

}  // namespace

void bind_narrow_weights(nb::module_& module) {
  module.def("weight_format", [](nb::handle parameter) {
    return format_of(Handle::of(parameter).parameter()->type.storage).name;
  });
  module.def("count_sizes", count_sizes);
  module.def("encode_narrow", encode_narrow);
  module.def("narrow_from_parts", narrow_from_parts);
  module.def("narrow_parameter", narrow_parameter);
  module.def("narrow_parts", narrow_parts);
}

}  // namespace plait
