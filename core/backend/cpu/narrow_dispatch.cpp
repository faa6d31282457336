// Picks the narrow kernels for this processor.
#include <cstdlib>
#include <string_view>

#include "backend/cpu/narrow/kernels.h"

#if defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace plait {

extern const NarrowKernels integers_baseline, integers_avx2, integers_avx_vnni,
    integers_avx512_vnni, integers_dotprod;
extern const NarrowKernels bfloat16_baseline, bfloat16_avx2, bfloat16_avx512_bf16, bfloat16_bfdot;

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

const NarrowKernels& choose_integers() {
#if defined(__x86_64__)
  if (may_use_avx512() && __builtin_cpu_supports("avx512vnni") &&
      __builtin_cpu_supports("avx512bw")) {
    return integers_avx512_vnni;
  }
  if (may_use_avx2()) return __builtin_cpu_supports("avxvnni") ? integers_avx_vnni : integers_avx2;
#elif defined(__aarch64__) && defined(__linux__)
  if (may_use(AT_HWCAP, HWCAP_ASIMDDP)) return integers_dotprod;
#endif
  return integers_baseline;
}

const NarrowKernels& choose_bfloat16() {
#if defined(__x86_64__)
  if (may_use_avx512() && __builtin_cpu_supports("avx512bf16")) return bfloat16_avx512_bf16;
  if (may_use_avx2()) return bfloat16_avx2;
#elif defined(__aarch64__) && defined(__linux__)
  if (may_use(AT_HWCAP2, HWCAP2_BF16)) return bfloat16_bfdot;
#endif
  return bfloat16_baseline;
}

}  // namespace

const NarrowKernels& narrow_kernels(Storage storage) {
  static const NarrowKernels &for_integers = choose_integers(), &for_bfloat16 = choose_bfloat16();
  return format_of(storage).is_integer ? for_integers : for_bfloat16;
}

}  // namespace plait
