// The parts of NVIDIA's driver, NVRTC and cuBLAS that plait calls. They are loaded at run time, so
// that plait builds with no toolkit. tests/gpu/stand_in checks these lists against the real
// headers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <type_traits>
#include <vector>

struct CUctx_st;
struct CUevent_st;
struct CUfunc_st;
struct CUmod_st;
struct CUstream_st;
struct _nvrtcProgram;
struct cublasContext;

namespace plait::cuda {

using Address = unsigned long long;

// Each entry is a symbol and its type, with `int` for any enumeration. Zero means success.
// clang-format off
#define PLAIT_DRIVER_CALLS(X)                                                                  \
  X(cuInit, int(unsigned))                                                                     \
  X(cuDriverGetVersion, int(int*))                                                             \
  X(cuGetErrorString, int(int, const char**))                                                  \
  X(cuDeviceGetCount, int(int*))                                                               \
  X(cuDeviceGet, int(int*, int))                                                               \
  X(cuDeviceGetAttribute, int(int*, int, int))                                                 \
  X(cuDevicePrimaryCtxRetain, int(CUctx_st**, int))                                            \
  X(cuCtxPushCurrent_v2, int(CUctx_st*))                                                       \
  X(cuCtxPopCurrent_v2, int(CUctx_st**))                                                       \
  X(cuCtxSynchronize, int())                                                                   \
  X(cuCtxGetLimit, int(size_t*, int))                                                          \
  X(cuCtxSetLimit, int(int, size_t))                                                           \
  X(cuMemAlloc_v2, int(Address*, size_t))                                                      \
  X(cuMemFree_v2, int(Address))                                                                \
  X(cuMemHostAlloc, int(void**, size_t, unsigned))                                             \
  X(cuMemFreeHost, int(void*))                                                                 \
  X(cuMemcpyAsync, int(Address, Address, size_t, CUstream_st*))                                \
  X(cuStreamCreate, int(CUstream_st**, unsigned))                                              \
  X(cuStreamSynchronize, int(CUstream_st*))                                                    \
  X(cuStreamWaitEvent, int(CUstream_st*, CUevent_st*, unsigned))                               \
  X(cuEventCreate, int(CUevent_st**, unsigned))                                                \
  X(cuEventRecord, int(CUevent_st*, CUstream_st*))                                             \
  X(cuEventQuery, int(CUevent_st*))                                                            \
  X(cuModuleLoadData, int(CUmod_st**, const void*))                                            \
  X(cuModuleGetFunction, int(CUfunc_st**, CUmod_st*, const char*))                             \
  X(cuFuncGetAttribute, int(int*, int, CUfunc_st*))                                            \
  X(cuLaunchKernel, int(CUfunc_st*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
                        unsigned, CUstream_st*, void**, void**))

#define PLAIT_NVRTC_CALLS(X)                                                                   \
  X(nvrtcCreateProgram, int(_nvrtcProgram**, const char*, const char*, int, const char* const*, \
                            const char* const*))                                               \
  X(nvrtcCompileProgram, int(_nvrtcProgram*, int, const char* const*))                         \
  X(nvrtcGetProgramLogSize, int(_nvrtcProgram*, size_t*))                                      \
  X(nvrtcGetProgramLog, int(_nvrtcProgram*, char*))                                            \
  X(nvrtcGetCUBINSize, int(_nvrtcProgram*, size_t*))                                           \
  X(nvrtcGetCUBIN, int(_nvrtcProgram*, char*))                                                 \
  X(nvrtcDestroyProgram, int(_nvrtcProgram**))

#define PLAIT_CUBLAS_CALLS(X)                                                                  \
  X(cublasCreate_v2, int(cublasContext**))                                                     \
  X(cublasSetStream_v2, int(cublasContext*, CUstream_st*))                                     \
  X(cublasGemmEx_64, int(cublasContext*, int, int, int64_t, int64_t, int64_t, const void*,     \
                         const void*, int, int64_t, const void*, int, int64_t, const void*,    \
                         void*, int, int64_t, int, int))

// Our name for a constant, NVIDIA's, and its value.
#define PLAIT_CUDA_CONSTANTS(X)                                          \
  X(out_of_memory, CUDA_ERROR_OUT_OF_MEMORY, 2)                          \
  X(not_ready, CUDA_ERROR_NOT_READY, 600)                                \
  X(capability_major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)  \
  X(capability_minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)  \
  X(stack_limit, CU_LIMIT_STACK_SIZE, 0)                                 \
  X(kernel_stack, CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, 3)                 \
  X(pinned_portable, CU_MEMHOSTALLOC_PORTABLE, 1)                        \
  X(pinned_mapped, CU_MEMHOSTALLOC_DEVICEMAP, 2)                         \
  X(stream_non_blocking, CU_STREAM_NON_BLOCKING, 1)                      \
  X(event_without_timing, CU_EVENT_DISABLE_TIMING, 2)                    \
  X(blas_plain, CUBLAS_OP_N, 0)                                          \
  X(blas_transposed, CUBLAS_OP_T, 1)                                     \
  X(blas_floats, CUDA_R_32F, 0)                                          \
  X(blas_in_float32, CUBLAS_COMPUTE_32F, 68)                             \
  X(blas_in_bfloat16, CUBLAS_COMPUTE_32F_FAST_16BF, 75)                  \
  X(blas_any_algorithm, CUBLAS_GEMM_DEFAULT, -1)                         \
  X(blas_not_started, CUBLAS_STATUS_NOT_INITIALIZED, 1)                  \
  X(blas_out_of_memory, CUBLAS_STATUS_ALLOC_FAILED, 3)
// clang-format on

#define PLAIT_DECLARE(name, theirs, value) inline constexpr int name = value;
PLAIT_CUDA_CONSTANTS(PLAIT_DECLARE)
#undef PLAIT_DECLARE

#define PLAIT_DECLARE(symbol, type) std::add_pointer_t<type> symbol;
struct Driver {
  PLAIT_DRIVER_CALLS(PLAIT_DECLARE)
};
struct Toolkit {
  PLAIT_NVRTC_CALLS(PLAIT_DECLARE)
  PLAIT_CUBLAS_CALLS(PLAIT_DECLARE)
};
#undef PLAIT_DECLARE

// These load their libraries on first use, or throw an error that says what to install. NVRTC and
// cuBLAS are looked for where the system looks, and then in `folders`.
const Driver& driver();
const Toolkit& load_toolkit(const std::vector<std::string>& folders);

// Throws unless the driver's result means success.
void check(int result, const char* action);

// Whether the driver was started in a process of which this one is a fork. It is useless here then.
bool is_forked();
void refuse_if_forked();

}  // namespace plait::cuda
