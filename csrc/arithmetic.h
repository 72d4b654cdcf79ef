// Small helpers for the host and the device.
#pragma once

#include "dtype.h"

namespace mmvto {

constexpr float kLog2E = 1.4426950408889634f, kLn2 = 0.6931471805599453f;

MMVTO_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

MMVTO_INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// A copy of std::min that was compiled for a newer instruction set could be linked into baseline code.
MMVTO_INLINE int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }

}  // namespace mmvto
