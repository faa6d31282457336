#include "backend/cpu/dispatch.h"

#include <cstdlib>

#include "backend/cpu/kernels/kernels.h"
#include "base/error.h"

namespace plait {

extern const Kernels avx512_kernels, avx2_kernels, baseline_kernels;

namespace {

struct Choice {
  std::string name;
  const Kernels* table;  // Null if this processor cannot run it.
};

std::vector<Choice> choices() {
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f");
  return {{"avx512", avx512 ? &avx512_kernels : nullptr},
          {"avx2", avx2 ? &avx2_kernels : nullptr},
          {"baseline", &baseline_kernels}};
#else
  return {{"avx512", nullptr}, {"avx2", nullptr}, {"baseline", &baseline_kernels}};
#endif
}

// PLAIT_ISA is a ceiling, so one setting serves a cluster of unlike machines.
const Kernels& choose() {
  const char* ceiling = std::getenv("PLAIT_ISA");
  bool allowed = !ceiling || !*ceiling;
  for (const Choice& choice : choices()) {
    allowed = allowed || choice.name == ceiling;
    if (allowed && choice.table) return *choice.table;
  }
  fail(Fault::value, "[PLAIT_ISA] expected avx512, avx2 or baseline, got '", ceiling, "'");
}

}  // namespace

const Kernels& kernels() {
  static const Kernels& chosen = choose();
  return chosen;
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Choice& choice : choices()) {
    if (choice.table) names.push_back(choice.name);
  }
  return names;
}

}  // namespace plait
