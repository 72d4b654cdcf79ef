// The CPU kernels are compiled once for each instruction set, and one of them is picked at run time.
#pragma once

#include <string>
#include <vector>

namespace mmvto {

// Each has all of the one before. The last includes VNNI.
enum class InstructionSet { baseline, avx2, avx512, avx512_bf16 };

// The best, unless told otherwise.
InstructionSet active_instruction_set();

// Those that this build has and this processor runs, best first.
std::vector<std::string> instruction_sets();
void use_instruction_set(const std::string& name);

}  // namespace mmvto

// The build names each copy of a table of functions after its instruction set. This is the active copy.
#define MMVTO_IF_ACTIVE(table, set) mmvto::active_instruction_set() == mmvto::InstructionSet::set ? table##_##set
#if defined(MMVTO_AVX512_BF16)
#define MMVTO_ACTIVE(table)                                                                      \
  (MMVTO_IF_ACTIVE(table, avx512_bf16) : MMVTO_IF_ACTIVE(table, avx512) : MMVTO_IF_ACTIVE(table, \
                                                                                          avx2) : table##_baseline)
#elif defined(__x86_64__)
#define MMVTO_ACTIVE(table) (MMVTO_IF_ACTIVE(table, avx512) : MMVTO_IF_ACTIVE(table, avx2) : table##_baseline)
#else
#define MMVTO_ACTIVE(table) table##_baseline
#endif
