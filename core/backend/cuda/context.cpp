#include "backend/cuda/context.h"

#include <memory>

#include "base/error.h"
// CMake makes this from kernels/. It defines `shared_source` and `kernel_source`.
#include "backend/cuda/sources.h"

namespace plait::cuda {
namespace {

constexpr int oldest_capability = 75;

Kernel find_kernel(CUmod_st* module, const char* name) {
  Kernel kernel;
  check(driver().cuModuleGetFunction(&kernel, module, name), "find a kernel");
  // The driver would otherwise enlarge every thread's stack at the first launch, by when the card
  // may be full.
  int needed = 0;
  size_t limit = 0;
  check(driver().cuFuncGetAttribute(&needed, kernel_stack, kernel), "describe a kernel");
  check(driver().cuCtxGetLimit(&limit, stack_limit), "describe the card");
  if (size_t(needed) > limit)
    check(driver().cuCtxSetLimit(stack_limit, needed), "make room for its kernels' stacks");
  return kernel;
}

}  // namespace

Context::Context(int ordinal, const Toolkit& toolkit) : toolkit(toolkit) {
  int card, major, minor;
  check(driver().cuDeviceGet(&card, ordinal), "find the card");
  check(driver().cuDeviceGetAttribute(&major, capability_major, card), "describe the card");
  check(driver().cuDeviceGetAttribute(&minor, capability_minor, card), "describe the card");
  capability_ = 10 * major + minor;
  if (capability_ < oldest_capability) {
    fail(Fault::state, "expected a card of compute capability 7.5 or more, got ", major, ".", minor,
         "; use the device \"cpu\"");
  }
  check(driver().cuDevicePrimaryCtxRetain(&context_, card), "open the card");
  const Current current(*this);
  CUmod_st* module = compile(std::string(shared_source) + kernel_source);
#define PLAIT_FIND(name) kernels.name = find_kernel(module, #name);
  PLAIT_KERNELS(PLAIT_FIND)
#undef PLAIT_FIND
}

Context::Current::Current(const Context& context) {
  refuse_if_forked();
  check(driver().cuCtxPushCurrent_v2(context.context_), "use the card");
}

Context::Current::~Current() {
  CUctx_st* popped;
  driver().cuCtxPopCurrent_v2(&popped);
}

CUmod_st* Context::compile(const std::string& source) const {
  _nvrtcProgram* program;
  if (toolkit.nvrtcCreateProgram(&program, source.c_str(), "plait.cu", 0, nullptr, nullptr) != 0) {
    fail(Fault::memory, "NVRTC could not start to compile");
  }
  const std::unique_ptr<_nvrtcProgram*, int (*)(_nvrtcProgram**)> owner(
      &program, toolkit.nvrtcDestroyProgram);
  const std::string architecture = "--gpu-architecture=sm_" + std::to_string(capability_);
  // The CPU flushes denormals too. With no implicit multiply-adds, an expression gives the same
  // bits whether it is interpreted or compiled.
  const char* options[] = {architecture.c_str(), "--std=c++17",
                           "--device-as-default-execution-space", "--ftz=true", "--fmad=false"};
  size_t size = 0;
  if (toolkit.nvrtcCompileProgram(program, std::size(options), options) != 0) {
    toolkit.nvrtcGetProgramLogSize(program, &size);
    std::string log(size, '\0');
    toolkit.nvrtcGetProgramLog(program, log.data());
    fail(Fault::state, "NVRTC could not compile for sm_", capability_,
         "; if the card is new, upgrade nvidia-cuda-nvrtc. It said:\n", log.c_str());
  }
  toolkit.nvrtcGetCUBINSize(program, &size);
  std::string image(size, '\0');
  toolkit.nvrtcGetCUBIN(program, image.data());
  CUmod_st* module;
  check(driver().cuModuleLoadData(&module, image.data()), "load its kernels");
  return module;
}

Kernel Context::compile_map(const std::string& body) const {
  const Current current(*this);
  return find_kernel(compile(std::string(shared_source) +
                             "namespace plait::cuda {\n"
                             "PLAIT_KERNEL(map_compiled, MapWork) {\n"
                             "map_elements(given, [](const Element& e) {\n" +
                             body + "});\n}\n}\n"),
                     "map_compiled");
}

std::byte* Context::allocate_on_card(size_t bytes) const {
  const Current current(*this);
  Address address;
  check(driver().cuMemAlloc_v2(&address, bytes), "allocate on the card");
  return reinterpret_cast<std::byte*>(address);
}

std::byte* Context::allocate_pinned(size_t bytes) const {
  const Current current(*this);
  void* address;
  check(driver().cuMemHostAlloc(&address, bytes, pinned_portable | pinned_mapped),
        "allocate pinned host memory");
  return static_cast<std::byte*>(address);
}

}  // namespace plait::cuda
