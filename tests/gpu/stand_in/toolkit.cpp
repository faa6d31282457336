// NVRTC's and cuBLAS's calls, and the check of the back end's declarations against the real ones.
#include <cublas_v2.h>
#include <nvrtc.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <list>
#include <memory>
#include <vector>

#include "backend/cuda/libraries.h"
#include "stand_in.h"

namespace {

template <class T>
using IntForEnum = std::conditional_t<std::is_enum_v<T> && sizeof(T) == sizeof(int), int, T>;
template <class Result, class... Parameters>
auto without_enums(Result (*)(Parameters...)) -> IntForEnum<Result> (*)(IntForEnum<Parameters>...);

using plait::cuda::Address;
#define CHECK_CALL(symbol, type) \
  static_assert(std::is_same_v<decltype(without_enums(&symbol)), std::add_pointer_t<type>>);
#define CHECK_CONSTANT(name, theirs, value) static_assert(theirs == value);
PLAIT_DRIVER_CALLS(CHECK_CALL)
PLAIT_NVRTC_CALLS(CHECK_CALL)
PLAIT_CUBLAS_CALLS(CHECK_CALL)
PLAIT_CUDA_CONSTANTS(CHECK_CONSTANT)

}  // namespace

struct _nvrtcProgram {
  std::string source, library;
};

struct cublasContext {
  CUstream stream;
};

// STAND_IN_REPLACE and STAND_IN_WITH plant a fault in the kernels' source.
nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* text, const char*, int,
                               const char* const*, const char* const*) {
  std::string source = text;
  if (const char* old = std::getenv("STAND_IN_REPLACE")) {
    source.replace(source.find(old), std::strlen(old), std::getenv("STAND_IN_WITH"));
  }
  *program = std::make_unique<_nvrtcProgram>(source).release();
  return NVRTC_SUCCESS;
}

// The host's compiler builds a library, which is kept for later runs.
nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int, const char* const*) {
  const std::string hash = std::to_string(std::hash<std::string>()(program->source));
  program->library = STAND_IN_CACHE "/" + hash + ".so";
  if (std::filesystem::exists(program->library)) return NVRTC_SUCCESS;
  const std::string own = STAND_IN_CACHE "/" + hash + "-" + std::to_string(gettid());
  std::ofstream(own + ".cpp") << program->source;
  const std::string command =
      STAND_IN_COMPILER " '" + own + ".cpp' -o '" + own + ".so' " STAND_IN_LIBRARIES;
  if (std::system(command.c_str()) != 0) return NVRTC_ERROR_COMPILATION;
  std::filesystem::rename(own + ".so", program->library);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram, size_t* size) { return *size = 1, NVRTC_SUCCESS; }
nvrtcResult nvrtcGetProgramLog(nvrtcProgram, char* log) { return *log = 0, NVRTC_SUCCESS; }

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* size) {
  return *size = program->library.size() + 1, NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* image) {
  return std::strcpy(image, program->library.c_str()), NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
  return std::unique_ptr<_nvrtcProgram>(*program).reset(), NVRTC_SUCCESS;
}

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  static std::list<cublasContext> handles;
  std::lock_guard lock(stand_in::mutex);
  return *handle = &handles.emplace_back(), CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  return handle->stream = stream, CUBLAS_STATUS_SUCCESS;
}

// C = alpha op(A) op(B) + beta C, where every matrix is stored by columns.
cublasStatus_t cublasSgemm(cublasHandle_t handle, cublasOperation_t a_op, cublasOperation_t b_op,
                           int m, int n, int k, const float* alpha, const float* a, int lda,
                           const float* b, int ldb, const float* beta, float* c, int ldc) {
  const bool a_plain = a_op == CUBLAS_OP_N, b_plain = b_op == CUBLAS_OP_N;
  if (lda < (a_plain ? m : k) || ldb < (b_plain ? k : n) || ldc < m)
    return CUBLAS_STATUS_INVALID_VALUE;
  stand_in::launch(handle->stream, [=, alpha = *alpha, beta = *beta] {
    for (const float* matrix : {a, b, static_cast<const float*>(c)}) {
      if (!stand_in::is_known(matrix, sizeof(float))) stand_in::die("cuBLAS was given host memory");
    }
    for (size_t j = 0; j < size_t(n); ++j) {
      for (size_t i = 0; i < size_t(m); ++i) {
        double total = 0;
        for (size_t p = 0; p < size_t(k); ++p) {
          total += a[a_plain ? p * lda + i : i * lda + p] * b[b_plain ? j * ldb + p : p * ldb + j];
        }
        c[j * ldc + i] = float(alpha * total + (beta == 0 ? 0 : beta * c[j * ldc + i]));
      }
    }
  });
  return CUBLAS_STATUS_SUCCESS;
}
