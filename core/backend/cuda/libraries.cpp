#include "backend/cuda/libraries.h"

#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <filesystem>

#include "base/error.h"

namespace plait::cuda {
namespace {

constexpr int oldest_driver = 13000;
std::atomic<bool> forked{false};

template <class Function>
void find_symbol(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  if (!function)
    fail(Fault::state, "expected CUDA 13, got a library with no ", name, "; update it");
}

#define PLAIT_FIND(symbol, type) find_symbol(library, #symbol, found.symbol);

std::string describe(const Driver& from, int result) {
  const char* text = nullptr;
  from.cuGetErrorString(result, &text);
  return (text ? text : "an unknown error") + (" (" + std::to_string(result) + ")");
}

Driver start_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) {
    fail(Fault::state, "expected NVIDIA's driver, got none (", dlerror(),
         "); install version 580 or later, or use the device \"cpu\"");
  }
  Driver found;
  PLAIT_DRIVER_CALLS(PLAIT_FIND)
  int version = 0;
  found.cuDriverGetVersion(&version);
  if (version < oldest_driver) {
    fail(Fault::state, "expected a driver for CUDA 13, got one for CUDA ", version / 1000,
         "; install NVIDIA's driver 580 or later");
  }
  if (const int result = found.cuInit(0)) {
    fail(Fault::state, "expected a GPU, but NVIDIA's driver reports: ", describe(found, result),
         "; see what nvidia-smi lists, and whether CUDA_VISIBLE_DEVICES hides it");
  }
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
  return found;
}

// `symbol` is any of the library's. `needed` starts the name of a file that the library opens
// itself, with no search of its folder.
void* open_library(const std::vector<std::string>& folders, const char* name, const char* symbol,
                   const char* needed) {
  const auto load_needed = [&](const std::filesystem::path& folder) {
    std::error_code unreadable;
    for (const auto& file : std::filesystem::directory_iterator(folder, unreadable)) {
      if (file.path().filename().string().starts_with(needed))
        dlopen(file.path().c_str(), RTLD_NOW);
    }
  };
  if (void* library = dlopen(name, RTLD_NOW)) {
    // Another package may have loaded it from a folder that the system does not search.
    Dl_info found;
    if (dladdr(dlsym(library, symbol), &found))
      load_needed(std::filesystem::absolute(found.dli_fname).parent_path());
    return library;
  }
  for (const std::filesystem::path folder : folders) {
    if (!exists(folder / name)) continue;
    load_needed(folder);
    if (void* library = dlopen((folder / name).c_str(), RTLD_NOW)) return library;
    fail(Fault::state, "cannot load ", name, ": ", dlerror(), "; reinstall 'plait[cuda]'");
  }
  fail(Fault::state, "expected NVIDIA's ", name, ", got none; run: pip install 'plait[cuda]'");
}

Toolkit open_toolkit(const std::vector<std::string>& folders) {
  Toolkit found;
  void* library =
      open_library(folders, "libnvrtc.so.13", "nvrtcCreateProgram", "libnvrtc-builtins.so.13");
  PLAIT_NVRTC_CALLS(PLAIT_FIND)
  library = open_library(folders, "libcublas.so.13", "cublasCreate_v2", "libcublasLt.so.13");
  PLAIT_CUBLAS_CALLS(PLAIT_FIND)
  return found;
}

#undef PLAIT_FIND

}  // namespace

const Driver& driver() {
  static const Driver started = start_driver();
  return started;
}

const Toolkit& load_toolkit(const std::vector<std::string>& folders) {
  static const Toolkit opened = open_toolkit(folders);
  return opened;
}

void check(int result, const char* action) {
  if (result == 0) return;
  fail(result == out_of_memory ? Fault::memory : Fault::state, "CUDA could not ", action, ": ",
       describe(driver(), result));
}

bool is_forked() { return forked; }

void refuse_if_forked() {
  if (!forked) return;
  fail(Fault::state,
       "a GPU cannot be used after a fork from a process that had used one; start processes with "
       "multiprocessing.get_context(\"spawn\"), or fork before the first use of a GPU");
}

}  // namespace plait::cuda
