#include "instruction_set.h"

#include <atomic>
#include <stdexcept>

namespace mmvto {
namespace {

constexpr const char* kNames[] = {"baseline", "avx2", "avx512", "avx512_bf16"};

InstructionSet best_supported() {
#ifdef __x86_64__
  __builtin_cpu_init();
  // F16C is older than both, and not every compiler can ask for it.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (!__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512bw") ||
        !__builtin_cpu_supports("avx512vl")) {
      return InstructionSet::avx2;
    }
#ifdef MMVTO_AVX512_BF16
    if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni"))
      return InstructionSet::avx512_bf16;
#endif
    return InstructionSet::avx512;
  }
#endif
  return InstructionSet::baseline;
}

std::atomic<InstructionSet> active{best_supported()};

}  // namespace

InstructionSet active_instruction_set() { return active.load(); }

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (int set = int(best_supported()); set >= 0; --set) names.push_back(kNames[set]);
  return names;
}

void use_instruction_set(const std::string& name) {
  for (int set = int(best_supported()); set >= 0; --set) {
    if (name == kNames[set]) return active.store(InstructionSet(set));
  }
  throw std::invalid_argument("this processor cannot run the instruction set " + name);
}

}  // namespace mmvto
