// The token ops on one split, in fp32. A row (a token, or one head of it) is read from memory once: the loops after
// the first find it in the L1 cache. The loops work on copies of the problem, as a store might alias the original.
#include "simd.h"
#include "tokens/cpu.h"

namespace mmvto::tokens {
namespace {

template <class T>
MMVTO_INLINE T* row_at(const void* data, int64_t offset) {
  return data ? static_cast<T*>(const_cast<void*>(data)) + offset : nullptr;
}

template <class T>
MMVTO_INLINE T* row_at(const Heads& x, int64_t sample, int64_t token, int64_t head) {
  return static_cast<T*>(x.data) + sample * x.sample_stride + token * x.token_stride + head * x.head_stride;
}

MMVTO_INLINE void accumulate(float* sums, const Floats& terms, int count) {
  store(sums, load(sums, count) + terms, count);
}

// layer_norm of one row, with no affine. The mean is kept as `center + drift`, so data far from 0 loses no digits.
template <class T>
struct LayerNorm {
  const T* row;
  float center, drift, rstd;

  // `produce(column, count)` gives the row's values, and may be what writes them.
  template <class Produce>
  MMVTO_INLINE LayerNorm(const T* values, int64_t width, float eps, Produce produce) : row(values) {
    Floats sums, deviations, squares;
    for_each_vector(width, [&](int64_t at, int count) MMVTO_BODY { sums = sums + produce(at, count); });
    center = total(sums) / width;
    for_each_vector(width, [&](int64_t at, int count) MMVTO_BODY {
      const Floats deviation = first_lanes(load(row + at, count) - center, count);
      deviations = deviations + deviation, squares = squares + deviation * deviation;
    });
    drift = total(deviations) / width;
    const float variance = total(squares) / width - drift * drift;
    rstd = 1 / __builtin_sqrtf((variance < 0 ? 0 : variance) + eps);
  }

  MMVTO_INLINE Floats at(int64_t column, int count) const {
    return first_lanes((load(row + column, count) - center - drift) * rstd, count);
  }
};

template <class T>
void adaln_forward(const AdaLNForward p, Split split, const float* modulation) {
  const float *gate = modulation, *film = gate + p.width, *shift = film + p.width;
  for (int64_t row = split.sample * p.tokens + split.first; row < split.sample * p.tokens + split.last; ++row) {
    const T *x = row_at<T>(p.x, row * p.width), *branch = row_at<T>(p.branch, row * p.width);
    T *stream = row_at<T>(p.stream, row * p.width), *y = row_at<T>(p.y, row * p.y_width);
    const LayerNorm<T> normalized(branch ? stream : x, p.width, p.eps, [&](int64_t at, int count) MMVTO_BODY {
      const Floats values = load(x + at, count);
      // Rounded first: the backward pass sees the stream as it is stored.
      return branch ? store(stream + at, values + load(gate + at, count) * load(branch + at, count), count) : values;
    });
    for_each_vector(p.width, [&](int64_t at, int count) MMVTO_BODY {
      store(y + at, normalized.at(at, count) * load(film + at, count) + load(shift + at, count), count);
    });
  }
}

// With n = layer_norm(stream) and dn = dy * (1 + scale): dx = rstd * (dn - mean(dn) - n * mean(dn * n)).
template <class T>
void adaln_backward(const AdaLNBackward p, Split split, const float* modulation, float* sums) {
  const float *gate = modulation, *film = gate + p.width, *shift = film + p.width;
  float *grad_gate = sums, *grad_scale = grad_gate + p.width, *grad_shift = grad_scale + p.width;
  memset(sums, 0, 3 * p.width * sizeof(float));
  for (int64_t row = split.sample * p.tokens + split.first; row < split.sample * p.tokens + split.last; ++row) {
    const T *stream = row_at<T>(p.stream, row * p.width), *branch = row_at<T>(p.branch, row * p.width);
    const T *grad_y = row_at<T>(p.grad_y, row * p.y_width), *grad_stream = row_at<T>(p.grad_stream, row * p.width);
    T *grad_x = row_at<T>(p.grad_x, row * p.width), *grad_branch = row_at<T>(p.grad_branch, row * p.width);
    T* y = row_at<T>(p.y, row * p.y_width);
    const LayerNorm<T> normalized(stream, p.width, p.eps,
                                  [&](int64_t at, int count) MMVTO_BODY { return load(stream + at, count); });
    Floats dn_sums, dn_n_sums;
    for_each_vector(p.width, [&](int64_t at, int count) MMVTO_BODY {
      const Floats n = normalized.at(at, count), dy = load(grad_y + at, count), gain = load(film + at, count);
      if (y) store(y + at, n * gain + load(shift + at, count), count);
      accumulate(grad_scale + at, dy * n, count);
      accumulate(grad_shift + at, dy, count);
      dn_sums = dn_sums + dy * gain, dn_n_sums = dn_n_sums + dy * gain * n;
    });
    const float dn_mean = total(dn_sums) / p.width, dn_n_mean = total(dn_n_sums) / p.width;
    for_each_vector(p.width, [&](int64_t at, int count) MMVTO_BODY {
      const Floats dn = load(grad_y + at, count) * load(film + at, count);
      Floats dx = (dn - dn_mean - normalized.at(at, count) * dn_n_mean) * normalized.rstd;
      if (grad_stream) dx = dx + load(grad_stream + at, count);
      store(grad_x + at, dx, count);
      if (!branch) return;
      store(grad_branch + at, dx * load(gate + at, count), count);
      accumulate(grad_gate + at, dx * load(branch + at, count), count);
    });
  }
}

// y = x * sigmoid(2u), with u = sqrt(2 / π) * (x + 0.044715 x³).
template <class T>
void gelu(const Gelu p, Split split) {
  constexpr float kLinear = 1.5957691216057308f, kCubic = kLinear * 0.044715f;  // of 2u
  constexpr float kSaturated = 9;  // past it the sigmoid is within 1e-28 of 0 or 1
  const T *x = row_at<T>(p.x, split.first), *grad_y = row_at<T>(p.grad_y, split.first);
  T *y = row_at<T>(p.y, split.first), *grad_x = row_at<T>(p.grad_x, split.first);
  for_each_vector(split.last - split.first, [&](int64_t at, int count) MMVTO_BODY {
    const Floats values = load(x + at, count);
    const Floats near = by_register([&](int i) MMVTO_BODY { return clamp(values.part[i], kSaturated); });
    const Floats square = near * near, soft = sigmoid<T>(near * (kLinear + kCubic * square));
    // Exactly 0 on the far left, where a huge x would magnify what is left of it.
    const Floats gate = by_register([&](int i) MMVTO_BODY { return near.part[i] > -kSaturated ? soft.part[i] : 0; });
    const Floats result = values * gate;
    if (y) store(y + at, result, count);
    if (!grad_x) return;
    const Floats derivative = gate + result * (1.0f - gate) * (kLinear + 3 * kCubic * square);
    store(grad_x + at, load(grad_y + at, count) * derivative, count);
  });
}

template <class T>
MMVTO_INLINE float dot(const T* a, const T* b, int64_t size) {
  Floats sums;
  for_each_vector(size, [&](int64_t at, int n) MMVTO_BODY { sums = sums + load(a + at, n) * load(b + at, n); });
  return total(sums);
}

template <class T>
void head_norm_forward(const HeadNormForward p, Split split, const float* gains) {
  for (int64_t token = split.first; token < split.last; ++token) {
    for (int64_t head = 0; head < p.heads; ++head) {
      const T* x = row_at<T>(p.x, split.sample, token, head);
      T* out = row_at<T>(p.out, split.sample, token, head);
      const float rstd = 1 / __builtin_sqrtf(dot(x, x, p.size) / p.size + p.eps), factor = rstd * gains[head];
      p.rstds[(split.sample * p.tokens + token) * p.heads + head] = rstd;
      for_each_vector(p.size, [&](int64_t at, int n) MMVTO_BODY { store(out + at, load(x + at, n) * factor, n); });
    }
  }
}

// dx = rstd * (gain * grad_out - out * mean(grad_out * out) / gain).
template <class T>
void head_norm_backward(const HeadNormBackward p, Split split, const float* gains) {
  for (int64_t token = split.first; token < split.last; ++token) {
    for (int64_t head = 0; head < p.heads; ++head) {
      const auto row_of = [&](const Heads& x) MMVTO_BODY { return row_at<T>(x, split.sample, token, head); };
      T *out = row_of(p.out), *grad_out = row_of(p.grad_out), *grad_x = row_of(p.grad_x);
      const int64_t row = (split.sample * p.tokens + token) * p.heads + head;
      const float along = dot(grad_out, out, p.size);
      const float factor = p.rstds[row] * gains[head], pull = p.rstds[row] * along / (gains[head] * p.size);
      if (p.dots) p.dots[row] = along;
      for_each_vector(p.size, [&](int64_t at, int count) MMVTO_BODY {
        store(grad_x + at, load(grad_out + at, count) * factor - load(out + at, count) * pull, count);
      });
    }
  }
}

}  // namespace

#define MMVTO_BY_DTYPE(kernel) \
  [](const auto& p, auto... rest) { with_type(p.dtype, [&](auto type) { kernel<decltype(type)>(p, rest...); }); }

// The build names these after the instruction set.
const RowKernels MMVTO_TABLE{MMVTO_BY_DTYPE(adaln_forward), MMVTO_BY_DTYPE(adaln_backward), MMVTO_BY_DTYPE(gelu),
                             MMVTO_BY_DTYPE(head_norm_forward), MMVTO_BY_DTYPE(head_norm_backward)};

}  // namespace mmvto::tokens
