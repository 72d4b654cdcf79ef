// Moves tokens between a tensor of any dtype and strides, and the matrices of matmul.h. Padding is 0.
#pragma once

#include "attention/cpu.h"
#include "matmul.h"

namespace mmvto::attention::cpu {
namespace {

// Consecutive tokens of one head.
struct Tokens {
  View view;
  int64_t offset, count, head_size;

  // A vector of one token's channels. Beyond the last token it is 0.
  MMVTO_INLINE Floats read(int64_t token, int64_t channel) const {
    if (token >= count) return 0;
    return with_type(view.dtype, [&](auto type) MMVTO_BODY { return load(at(type, token, channel), lanes(channel)); });
  }

  MMVTO_INLINE void write(int64_t token, int64_t channel, const Floats& values) const {
    with_type(view.dtype, [&](auto type) MMVTO_BODY { store(at(type, token, channel), values, lanes(channel)); });
  }

  template <class T>
  MMVTO_INLINE T* at(T, int64_t token, int64_t channel) const {
    return static_cast<T*>(view.data) + offset + token * view.token_stride + channel;
  }

  MMVTO_INLINE int lanes(int64_t channel) const { return int(lesser(head_size - channel, kLanes)); }
};

// Of a square with a register's lanes on a side.
MMVTO_INLINE void copy_transposed(const Matrix& to, const Matrix& from) {
  Register rows[kRegisterLanes];
#pragma GCC unroll 16
  for (int i = 0; i < kRegisterLanes; ++i) rows[i] = from.registers(i)[0];
  transpose(rows);
#pragma GCC unroll 16
  for (int i = 0; i < kRegisterLanes; ++i) to.registers(i)[0] = rows[i];
}

// A row for each token, for a sum over channels.
template <class Terms>
void pack_rows(const Matrix to, const Tokens from) {
  for (int64_t token = 0; token < from.count; ++token) {
    for (int64_t channel = 0; channel < from.head_size; channel += kLanes) {
      Terms::store_along(to.at(token, channel / Terms::kDepth), from.read(token, channel));
    }
  }
}

// The same, transposed: a lane for each token.
template <class Terms>
void pack_lanes(const Matrix to, const Tokens from) {
  Floats buffer[kRegisterLanes];
  const Matrix rows{reinterpret_cast<float*>(buffer), kLanes};
  for (int64_t first = 0; first < ceil_div(from.count, kLanes) * kLanes; first += kRegisterLanes) {
    for (int64_t channel = 0; channel < from.head_size; channel += kLanes) {
      for (int i = 0; i < kRegisterLanes; ++i) Terms::store_along(rows.at(i), from.read(first + i, channel));
      for (int word = 0; word < kLanes / Terms::kDepth; word += kRegisterLanes) {
        copy_transposed(to.from(channel / Terms::kDepth + word, first), rows.from(0, word));
      }
    }
  }
}

// A lane for each channel, for a sum over tokens.
template <class Terms>
void pack_across(const Matrix to, const Tokens from) {
  for (int64_t token = 0; token < from.count; token += Terms::kDepth) {
    for (int64_t channel = 0; channel < from.head_size; channel += kLanes) {
      Floats rows[Terms::kDepth];
      for (int i = 0; i < Terms::kDepth; ++i) rows[i] = from.read(token + i, channel);
      store_across<Terms>(to.at(token / Terms::kDepth, channel), rows);
    }
  }
}

// `from` has a row for each token.
void unpack_rows(const Tokens to, const Matrix from, float factor) {
  for (int64_t token = 0; token < to.count; ++token) {
    for (int64_t channel = 0; channel < to.head_size; channel += kLanes) {
      to.write(token, channel, load(from.at(token, channel)) * factor);
    }
  }
}

// `from` has a lane for each token, which `factor(token)` scales.
template <class Factor>
void unpack_lanes(const Tokens to, const Matrix from, Factor factor) {
  Floats buffer[kRegisterLanes];
  const Matrix rows{reinterpret_cast<float*>(buffer), kLanes};
  for (int64_t first = 0; first < to.count; first += kRegisterLanes) {
    for (int64_t channel = 0; channel < to.head_size; channel += kLanes) {
      for (int lane = 0; lane < kLanes; lane += kRegisterLanes) {
        copy_transposed(rows.from(0, lane), from.from(channel + lane, first));
      }
      for (int i = 0; i < lesser(to.count - first, kRegisterLanes); ++i) {
        to.write(first + i, channel, buffer[i] * factor(first + i));
      }
    }
  }
}

}  // namespace
}  // namespace mmvto::attention::cpu
