#pragma once

#include <atomic>
#include <mutex>
#include <unordered_map>

#include "backend/cuda/libraries.h"

namespace plait::cuda {

// The kernels that every card has. Each is defined in kernels/.
// clang-format off
#define PLAIT_KERNELS(X)                                                         \
  X(fill) X(sum) X(gather) X(scatter) X(reduce) X(scan) X(sort) X(sum_squares)   \
  X(normalize) X(normalize_backward) X(product) X(product_sums) X(map_floats)    \
  X(map_integers) X(update)
// clang-format on

using Kernel = CUfunc_st*;

// One card's context, which PyTorch shares if it is loaded too, and the code compiled for it.
class Context {
 public:
  // Compiles the kernels that every card has.
  Context(int ordinal, const Toolkit& toolkit);

  // Calls to the driver need one of these. It leaves the thread's own context as it was.
  class Current {
   public:
    explicit Current(const Context& context);
    ~Current();
    Current(const Current&) = delete;
  };

  // Compiles the body of a function of `const Element& e` as a Map kernel.
  Kernel compile_map(const std::string& body) const;

  // Both kinds have one address on the host and on the card.
  std::byte* allocate_on_card(size_t bytes) const;
  std::byte* allocate_pinned(size_t bytes) const;

  const Toolkit& toolkit;
#define PLAIT_DECLARE(name) Kernel name;
  struct {
    PLAIT_KERNELS(PLAIT_DECLARE)
  } kernels;
#undef PLAIT_DECLARE

 private:
  CUmod_st* compile(const std::string& source) const;

  CUctx_st* context_;
  int capability_;
};

}  // namespace plait::cuda
