// NVRTC's and cuBLAS's calls, and the check of the back end's declarations against the real ones.
#include <cublas_v2.h>
#include <nvrtc.h>
#include <unistd.h>

#include <bit>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <list>
#include <memory>
#include <numeric>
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
  if (stand_in::is_full()) return CUBLAS_STATUS_NOT_INITIALIZED;
  std::lock_guard lock(stand_in::mutex);
  return *handle = &handles.emplace_back(), CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  return handle->stream = stream, CUBLAS_STATUS_SUCCESS;
}

// C = alpha op(A) op(B) + beta C, where every matrix is stored by columns.
cublasStatus_t cublasGemmEx_64(cublasHandle_t handle, cublasOperation_t a_op,
                               cublasOperation_t b_op, int64_t m, int64_t n, int64_t k,
                               const void* alpha, const void* a, cudaDataType a_type, int64_t lda,
                               const void* b, cudaDataType b_type, int64_t ldb, const void* beta,
                               void* c, cudaDataType c_type, int64_t ldc,
                               cublasComputeType_t arithmetic, cublasGemmAlgo_t) {
  const bool a_plain = a_op == CUBLAS_OP_N, b_plain = b_op == CUBLAS_OP_N;
  const bool narrow = arithmetic == CUBLAS_COMPUTE_32F_FAST_16BF;
  if (lda < (a_plain ? m : k) || ldb < (b_plain ? k : n) || ldc < m)
    return CUBLAS_STATUS_INVALID_VALUE;
  if (a_type != CUDA_R_32F || b_type != CUDA_R_32F || c_type != CUDA_R_32F ||
      (!narrow && arithmetic != CUBLAS_COMPUTE_32F))
    return CUBLAS_STATUS_NOT_SUPPORTED;
  // That arithmetic allows TF32 as well as bfloat16, so this keeps TF32's three further bits.
  const auto at = [narrow](const void* matrix, int64_t offset) {
    const uint32_t bits = static_cast<const uint32_t*>(matrix)[offset];
    return std::bit_cast<float>(narrow ? bits & 0xffffe000 : bits);
  };
  const float gain = *static_cast<const float*>(alpha), keep = *static_cast<const float*>(beta);
  stand_in::launch(handle->stream, [=] {
    for (const void* matrix : {a, b, static_cast<const void*>(c)}) {
      if (!stand_in::is_known(matrix, sizeof(float))) stand_in::die("cuBLAS was given host memory");
    }
    std::vector<float> left(m * k), column(k);
    for (int64_t i = 0; i < m; ++i) {
      for (int64_t p = 0; p < k; ++p) left[i * k + p] = at(a, a_plain ? p * lda + i : i * lda + p);
    }
    for (int64_t j = 0; j < n; ++j) {
      for (int64_t p = 0; p < k; ++p) column[p] = at(b, b_plain ? j * ldb + p : p * ldb + j);
      for (int64_t i = 0; i < m; ++i) {
        const double total = std::inner_product(column.begin(), column.end(), &left[i * k], 0.0);
        float& result = static_cast<float*>(c)[j * ldc + i];
        result = float(gain * total + (keep == 0 ? 0 : keep * result));
      }
    }
  });
  return CUBLAS_STATUS_SUCCESS;
}
