// The driver's calls, defined against the real cuda.h.
#include <dlfcn.h>
#include <elf.h>

#include <cstring>
#include <deque>
#include <list>
#include <map>
#include <utility>
#include <vector>

#include "stand_in.h"

using namespace stand_in;
using Lock = std::lock_guard<std::recursive_mutex>;

struct CUctx_st {
  int card;
  size_t stack_bytes = 1024;  // For each thread.
};
// For each stream, how much of its work is sure to have ended by some point.
using Clock = std::map<CUstream, size_t>;
struct CUstream_st {
  struct Work {
    std::function<void()> run;
    Clock after;
  };

  int card;
  std::deque<Work> pending;
  std::vector<Turns> done;
  Clock awaited;
};
// A place in a stream.
struct CUevent_st {
  CUstream stream = nullptr;
  Clock after;
  bool asked = false;

  size_t position() const { return after.at(stream); }
};
struct CUmod_st {
  int card;
  void* library;
  std::string cubin;  // From the real NVRTC. It cannot run here, so its kernels do nothing.
};
struct CUfunc_st {
  int card;
  std::string name;
  void (*entry)(const void*);
  unsigned argument_size;

  // The interpreters' registers are on their stacks. This is the larger frame that NVRTC makes.
  int stack_bytes() const { return name == "map_floats" || name == "map_integers" ? 2064 : 0; }
};

namespace {

CUctx_st contexts[card_count] = {{0}, {1}};
thread_local std::vector<CUcontext> context_stack;
// They are never destroyed, since daemon threads may outlive static destructors.
auto& streams = *new std::list<CUstream_st>;
auto& events = *new std::list<CUevent_st>;
auto& modules = *new std::list<CUmod_st>;
auto& functions = *new std::list<CUfunc_st>;
auto& counts = *new std::map<std::string, long>;

int current_card() {
  if (context_stack.empty()) die("a call with no current context");
  return context_stack.back()->card;
}

void expect_current(int card) {
  if (card != current_card()) die("a stream or a kernel was used in another card's context");
}

size_t end_of(CUstream stream) { return stream->done.size() + stream->pending.size(); }

// Work comes after what its stream has been told to await, and after all that has already ended.
Clock clock_of(CUstream stream) {
  Clock clock = stream->awaited;
  for (CUstream_st& other : streams) clock[&other] = std::max(clock[&other], other.done.size());
  clock[stream] = end_of(stream);
  return clock;
}

void enqueue(CUstream stream, std::function<void()> work) {
  if (!free_kernels) stream->pending.push_back({std::move(work), clock_of(stream)});
}

void run_until(CUstream stream, size_t position) {
  for (; stream->done.size() < position; stream->pending.pop_front()) {
    auto& [run, after] = stream->pending.front();
    for (const auto& [other, end] : after) run_until(other, end);
    std::vector<Turns> unordered;
    for (CUstream_st& other : streams) {
      unordered.insert(unordered.end(), other.done.begin() + after[&other], other.done.end());
    }
    open_memory_of(stream->card);
    stream->done.push_back(run_work(std::move(unordered), run));
  }
}

void finish(CUstream stream, size_t position) {
  run_until(stream, position);
  open_memory_of(pinned);
}

}  // namespace

void stand_in::launch(CUstream stream, std::function<void()> work) {
  Lock lock(mutex);
  expect_current(stream->card);
  ++counts["launches"];
  enqueue(stream, std::move(work));
}

// How many launches, waits, uploads, uploaded bytes, streams or modules there have been, or
// launches or blocks of one kernel.
extern "C" long stand_in_count(const char* what) {
  Lock lock(mutex);
  return counts[what];
}

CUresult cuInit(unsigned) {
  return setting("CARDS", card_count) > 0 ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

// The real NVRTC asks for the driver's private tables, to use its cache.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuDriverGetVersion(int* version) {
  *version = int(setting("VERSION", 13000));
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory"
          : error == CUDA_ERROR_NO_DEVICE   ? "no CUDA-capable device is detected"
                                            : "an error";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  *count = int(setting("CARDS", card_count));
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return ordinal < card_count ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  const int capability = int(setting("CAPABILITY", 90));
  *value =
      attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? capability / 10 : capability % 10;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = &contexts[device];
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  context_stack.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  *context = &contexts[current_card()];
  context_stack.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetLimit(size_t* value, CUlimit) {
  Lock lock(mutex);
  *value = contexts[current_card()].stack_bytes;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetLimit(CUlimit, size_t value) {
  Lock lock(mutex);
  if (is_full()) return CUDA_ERROR_OUT_OF_MEMORY;
  contexts[current_card()].stack_bytes = value;
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
  Lock lock(mutex);
  ++counts["waits"];
  for (CUstream_st& stream : streams) {
    if (stream.card == current_card()) finish(&stream, end_of(&stream));
  }
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  Lock lock(mutex);
  if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
  *address = is_full() ? 0 : CUdeviceptr(allocate(current_card(), bytes));
  return *address ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemHostAlloc(void** address, size_t bytes, unsigned) {
  Lock lock(mutex);
  current_card();
  *address = allocate(pinned, bytes);
  return *address ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemFree(CUdeviceptr address) { return cuMemFreeHost(reinterpret_cast<void*>(address)); }

CUresult cuMemFreeHost(void* address) {
  Lock lock(mutex);
  current_card();
  release(address);
  return CUDA_SUCCESS;
}

// The source is read only when the copy runs, so it must stay as it is until then.
CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  Lock lock(mutex);
  expect_current(stream->card);
  void *target = reinterpret_cast<void*>(to), *source = reinterpret_cast<void*>(from);
  is_known(source, bytes);
  if (is_known(target, bytes)) ++counts["uploads"], counts["uploaded bytes"] += bytes;
  enqueue(stream, [=] { std::memcpy(target, source, bytes); });
  return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* stream, unsigned) {
  Lock lock(mutex);
  ++counts["streams"];
  *stream = &streams.emplace_back(CUstream_st{current_card()});
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  Lock lock(mutex);
  ++counts["waits"];
  if (!setting("DROP_WAITS", 0)) finish(stream, end_of(stream));
  return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  Lock lock(mutex);
  if (setting("DROP_EVENT_WAITS", 0) || !event->stream) return CUDA_SUCCESS;
  for (const auto& [other, end] : event->after) {
    stream->awaited[other] = std::max(stream->awaited[other], end);
  }
  enqueue(stream, [] {});
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned) {
  Lock lock(mutex);
  current_card();
  *event = &events.emplace_back();
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  Lock lock(mutex);
  *event = {stream, clock_of(stream)};
  return CUDA_SUCCESS;
}

// Work that nothing has waited for is done by the second time of asking.
CUresult cuEventQuery(CUevent event) {
  Lock lock(mutex);
  if (!event->stream || event->stream->done.size() >= event->position()) return CUDA_SUCCESS;
  if (!std::exchange(event->asked, true)) return CUDA_ERROR_NOT_READY;
  finish(event->stream, event->position());
  return CUDA_SUCCESS;
}

// The image is a real cubin, or else the path of a library that the stand-in for NVRTC has built.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  Lock lock(mutex);
  ++counts["modules"];
  if (is_full()) return CUDA_ERROR_OUT_OF_MEMORY;
  const auto* text = static_cast<const char*>(image);
  *module = &modules.emplace_back(CUmod_st{current_card()});
  if (std::memcmp(image, ELFMAG, SELFMAG) == 0) {
    const auto& header = *static_cast<const Elf64_Ehdr*>(image);
    (*module)->cubin.assign(text, header.e_shoff);
    return header.e_machine == EM_CUDA ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
  }
  (*module)->library = dlopen(text, RTLD_NOW);
  if (!(*module)->library) die(dlerror());
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* given) {
  Lock lock(mutex);
  const std::string name = given;
  CUfunc_st& found = *(*function = &functions.emplace_back(CUfunc_st{module->card, name}));
  if (!module->library) {
    return module->cubin.find(".text." + name + '\0') == std::string::npos ? CUDA_ERROR_NOT_FOUND
                                                                           : CUDA_SUCCESS;
  }
  found.entry =
      reinterpret_cast<void (*)(const void*)>(dlsym(module->library, (name + "_entry").c_str()));
  if (!found.entry) return CUDA_ERROR_NOT_FOUND;
  found.argument_size =
      *static_cast<unsigned*>(dlsym(module->library, (name + "_argument_size").c_str()));
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  *value = function->stack_bytes();
  return attribute == CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                        unsigned threads, unsigned block_y, unsigned block_z, unsigned,
                        CUstream stream, void** arguments, void**) {
  Lock lock(mutex);
  expect_current(function->card);
  if (blocks == 0 || blocks > INT32_MAX || threads != 128 ||
      grid_y * grid_z * block_y * block_z != 1) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  if (size_t(function->stack_bytes()) > contexts[function->card].stack_bytes) {
    if (CUresult failure = cuCtxSetLimit(CU_LIMIT_STACK_SIZE, function->stack_bytes()))
      return failure;
  }
  ++counts[function->name];
  counts[function->name + " blocks"] += blocks;
  const auto* first = static_cast<const char*>(arguments[0]);
  launch(stream, [=, argument = std::vector(first, first + function->argument_size)] {
    if (function->entry)
      run_blocks(function->name, blocks, [&] { function->entry(argument.data()); });
  });
  return CUDA_SUCCESS;
}
