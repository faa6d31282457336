#pragma once

#include <cstddef>
#include <cstdint>

namespace plait {

// In order of promotion.
enum class DType : uint8_t { boolean, int64, float32 };

constexpr size_t item_size(DType dtype) {
  return dtype == DType::float32 ? 4 : dtype == DType::int64 ? 8 : 1;
}

constexpr const char* dtype_name(DType dtype) {
  return dtype == DType::float32 ? "float32" : dtype == DType::int64 ? "int64" : "bool";
}

// Calls `function` with a value of the C++ type that `dtype` stands for.
template <class Function>
void with_dtype(DType dtype, Function function) {
  if (dtype == DType::float32) return function(float{});
  if (dtype == DType::int64) return function(int64_t{});
  return function(bool{});
}

}  // namespace plait
