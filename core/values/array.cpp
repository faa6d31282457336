#include "values/array.h"

#include <cstring>

#include "base/error.h"

namespace plait {
namespace {

// Weights in training are replaced after every graph, so packing waits for enough demand: two
// products that would each have packed the matrix anyway, or three that can do without.
constexpr size_t demand_before_packing = 6;

}  // namespace

std::shared_ptr<Array> Array::copy_of(const Type& type, const void* elements) {
  auto array = std::make_shared<Array>(type);
  if (type.size > 0) std::memcpy(array->data(), elements, type.bytes());
  return array;
}

std::shared_ptr<Array> Array::zeros(const Type& type) {
  auto array = std::make_shared<Array>(type);
  std::memset(array->data(), 0, type.bytes());
  return array;
}

std::shared_ptr<const Block> Array::packed(const Matrix& matrix, bool needed) const {
  Packing& packing = packings_[matrix.layout == Matrix::transposed];
  std::unique_lock lock(mutex_);
  if (packing.block) return packing.inner == matrix.inner ? packing.block : nullptr;
  if (packing.demand >= demand_before_packing) return nullptr;
  packing.demand += needed ? 3 : 2;
  if (packing.demand < demand_before_packing) return nullptr;
  const size_t changes = changes_;
  lock.unlock();  // Other threads carry on from the plain elements meanwhile.

  const size_t panel = kernels().panel_width;
  const size_t floats = matrix.inner * ((matrix.columns + panel - 1) / panel * panel);
  std::shared_ptr<const Block> block;
  try {
    block = std::make_shared<Block>(default_pool()->allocate(floats * sizeof(float)));
  } catch (const Error&) {
    return nullptr;  // The copy is only for speed.
  }
  kernels().pack(matrix, block->data<float>());

  lock.lock();
  if (changes == changes_) packing = {block, matrix.inner};
  return block;
}

void Array::forget_packed() {
  std::lock_guard lock(mutex_);
  ++changes_;
  for (Packing& packing : packings_) packing = {};
}

}  // namespace plait
