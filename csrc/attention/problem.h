// One call of attention over key spans. mmvto_fast/ops/attention/spans.py states the contract.
#pragma once

#include "arithmetic.h"

namespace mmvto::attention {

// Of q. There is at least one query, and the head size is 64 or 128.
struct Shape {
  int samples, queries, heads, head_size;
};

// Consecutive tokens of one head.
struct Tokens {
  uint16_t* first;
  unsigned stride;
  int count;

  MMVTO_INLINE Tokens from(int token) const { return {first + int64_t{token} * stride, stride, count - token}; }
};

// A span is the tokens at one row and column of a View. Queries have one column, a dense batch of garments has a column
// for each slot, and a pool has one garment in each row.
struct Span {
  int row;
  int column = 0;
};

// A 16-bit tensor as [row, column, token, head, D]. D is contiguous, and the other strides are whole 16-byte vectors.
struct View {
  static constexpr int kMostTokenStride = 1 << 25;  // so that a thread's offset in a tile fits 32 bits

  uint16_t* data;
  int64_t row_stride, column_stride, head_stride;
  unsigned token_stride;
  int tokens;

  MMVTO_INLINE Tokens at(Span span, int head) const {
    return {data + span.row * row_stride + span.column * column_stride + head * head_stride, token_stride, tokens};
  }
};

struct KeysAndValues {
  View k, v;
};

// `present` or `slots`, as [samples, slots].
struct Selection {
  static constexpr int kHostEntries = 256;

  const void* entries;  // null if they are in `host_entries`
  int entry_bytes;      // 0 for no selection, 1 for `present`, 4 or 8 for `slots`
  int slots, pool_size;
  int32_t host_entries[kHostEntries];  // a selection from the CPU, which so reaches the kernel among its parameters

  MMVTO_INLINE bool packed() const { return entry_bytes > 1; }

  MMVTO_INLINE int64_t operator[](int index) const {
    if (entry_bytes == 0) return true;
    if (!entries) return host_entries[index];
    if (entry_bytes == 1) return static_cast<const uint8_t*>(entries)[index];
    if (entry_bytes == 4) return static_cast<const int32_t*>(entries)[index];
    return static_cast<const int64_t*>(entries)[index];
  }
};

// The spans that the selection names, and the conditioning tokens, which are one more span of each sample.
enum Part { kNamed, kConditioning, kParts };

struct Problem {
  Shape shape;
  DType dtype;
  float scale, scale_log2;  // the second is for exponentials in base 2
  View q;
  KeysAndValues parts[kParts];
  Selection selection;
};

struct Forward : Problem {
  bool zeros;  // whether absent spans count as keys of 0
  View out;
  float* lse;  // [B, H, Lq]
};

struct Backward : Problem {
  bool deterministic;
  View grad_out, out, grad_q;
  KeysAndValues grads[kParts];
  const float* lse;
  float* workspace;
};

}  // namespace mmvto::attention
