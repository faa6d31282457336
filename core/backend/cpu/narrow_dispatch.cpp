// Picks the narrow kernels for this processor.
#include <cstdlib>
#include <string_view>

#include "backend/cpu/narrow/kernels.h"

#if defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace plait {

extern const Int8Kernels int8_baseline, int8_avx2, int8_avx_vnni, int8_avx512_vnni, int8_dotprod;
extern const Bfloat16Kernels bfloat16_baseline, bfloat16_avx2, bfloat16_avx512_bf16, bfloat16_bfdot;

namespace {

#if defined(__x86_64__)
// The float32 kernels have been chosen under PLAIT_ISA's ceiling, so these follow them.
bool may_use_avx512() { return kernels().instruction_set == std::string_view("avx512"); }
bool may_use_avx2() { return kernels().instruction_set != std::string_view("baseline"); }
#elif defined(__aarch64__) && defined(__linux__)
bool may_use(unsigned long entry, unsigned long feature) {
  const char* ceiling = std::getenv("PLAIT_ISA");
  return (getauxval(entry) & feature) && !(ceiling && ceiling == std::string_view("baseline"));
}
#endif

const Int8Kernels& choose_int8() {
#if defined(__x86_64__)
  if (may_use_avx512() && __builtin_cpu_supports("avx512vnni") &&
      __builtin_cpu_supports("avx512bw")) {
    return int8_avx512_vnni;
  }
  if (may_use_avx2()) return __builtin_cpu_supports("avxvnni") ? int8_avx_vnni : int8_avx2;
#elif defined(__aarch64__) && defined(__linux__)
  if (may_use(AT_HWCAP, HWCAP_ASIMDDP)) return int8_dotprod;
#endif
  return int8_baseline;
}

const Bfloat16Kernels& choose_bfloat16() {
#if defined(__x86_64__)
  if (may_use_avx512() && __builtin_cpu_supports("avx512bf16")) return bfloat16_avx512_bf16;
  if (may_use_avx2()) return bfloat16_avx2;
#elif defined(__aarch64__) && defined(__linux__)
  if (may_use(AT_HWCAP2, HWCAP2_BF16)) return bfloat16_bfdot;
#endif
  return bfloat16_baseline;
}

}  // namespace

const Int8Kernels& int8_kernels() {
  static const Int8Kernels& chosen = choose_int8();
  return chosen;
}

const Bfloat16Kernels& bfloat16_kernels() {
  static const Bfloat16Kernels& chosen = choose_bfloat16();
  return chosen;
}

}  // namespace plait
