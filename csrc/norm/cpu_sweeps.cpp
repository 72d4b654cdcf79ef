#include "norm/cpu_sweeps.h"

#include <type_traits>

#include "norm/math.h"
#include "simd.h"

namespace mmvto::norm::cpu {
namespace {

static_assert(kWidestVector % kLanes == 0);

// An fp32 sum takes at most this many terms before it moves into a double, which bounds its drift.
constexpr int64_t kBlockPeriods = 64;

// Calls body(element, lane, count) for each vector of [first, last); only the last can have count < kLanes.
template <class Body>
MMVTO_INLINE void for_each_vector(int64_t first, int64_t last, int64_t period, Body body) {
  for (; first + period <= last; first += period) {
    for (int64_t lane = 0; lane < period; lane += kLanes) body(first + lane, lane, kLanes);
  }
  int64_t lane = 0;
  for (; first + lane + kLanes <= last; lane += kLanes) body(first + lane, lane, kLanes);
  if (first + lane < last) body(first + lane, lane, int(last - first - lane));
}

MMVTO_INLINE void clear_block(const Run& run, const Lanes& lanes) {
  memset(lanes.first_block, 0, run.period * sizeof(float));
  memset(lanes.second_block, 0, run.period * sizeof(float));
}

MMVTO_INLINE void accumulate(float* sums, Floats terms) { store(sums, load(sums) + terms); }

// Sums the values that `produce(element, lane, count)` gives, and their squares. In fp32 each lane sums deviations
// from its mean so far, so a large mean cancels nothing. The blocks start short, because an early mean may be far off.
template <class Produce>
MMVTO_INLINE void sum_moments(const Run run, const Lanes lanes, Produce produce) {
  const int64_t end = run.first + run.count, used_lanes = lesser(run.count, run.period);
  for_each_vector(run.first, run.first + used_lanes, run.period, [&](int64_t at, int64_t lane, int count) MMVTO_BODY {
    store(lanes.pivot + lane, produce(at, lane, count));
  });
  for (int64_t done = 0, periods = 4; done * run.period < run.count;) {
    const int64_t first = run.first + done * run.period, last = lesser(first + periods * run.period, end);
    clear_block(run, lanes);
    for_each_vector(first, last, run.period, [&](int64_t at, int64_t lane, int count) MMVTO_BODY {
      const Floats deviation = first_lanes(produce(at, lane, count) - load(lanes.pivot + lane), count);
      accumulate(lanes.first_block + lane, deviation);
      accumulate(lanes.second_block + lane, deviation * deviation);
    });
    done += periods;
    periods = lesser(4 * done, kBlockPeriods);
    const auto flush = [&](int64_t begin, int64_t stop, double terms) MMVTO_BODY {
      const double per_term = 1.0 / done;
      for (int64_t lane = begin; lane < stop; ++lane) {
        const double pivot = lanes.pivot[lane], deviations = lanes.first_block[lane];
        lanes.first_sum[lane] += terms * pivot + deviations;
        lanes.second_sum[lane] += (terms * pivot + 2 * deviations) * pivot + lanes.second_block[lane];
        lanes.pivot[lane] = float(lanes.first_sum[lane] * per_term);
      }
    };
    const int64_t whole_periods = (last - first) / run.period, longer_lanes = (last - first) % run.period;
    flush(0, longer_lanes, whole_periods + 1);
    flush(longer_lanes, used_lanes, whole_periods);
  }
}

// Calls body with `flag` as a compile-time constant. A branch inside a sweep costs it a third of its speed.
template <class Body>
MMVTO_INLINE void with_flag(bool flag, Body body) {
  flag ? body(std::true_type{}) : body(std::false_type{});
}

// Calls body(T{}, silu) with the element type and the activation as constants.
template <class Problem, class Body>
MMVTO_INLINE void specialize(const Problem& p, Body body) {
  with_type(p.shape.dtype, [&](auto type) { with_flag(p.silu, [&](auto silu) { body(type, silu); }); });
}

// The same, and one more flag.
template <class Body>
MMVTO_INLINE void specialize(const Backward& p, bool flag, Body body) {
  specialize(p, [&](auto type, auto silu) { with_flag(flag, [&](auto constant) { body(type, silu, constant); }); });
}

template <class T, bool Silu>
MMVTO_INLINE Activation<Floats> activate_at(Floats centered, const Lanes& lanes, int64_t lane) {
  const Floats z = pre_activation(centered, load(lanes.gain + lane), load(lanes.offset + lane));
  return activate<Silu>(z, [](Floats v) MMVTO_BODY { return sigmoid<T>(v); });
}

// The loops copy what they need into locals: a store through a pointer might alias anything else.

void moments(const Forward& p, const Run& run, const Lanes& lanes) {
  with_type(p.shape.dtype, [&](auto type) {
    const auto* x = static_cast<const decltype(type)*>(p.x);
    sum_moments(run, lanes, [=](int64_t at, int64_t, int count) MMVTO_BODY { return load(x + at, count); });
  });
}

void add(const Add& p, const Run& run, const Lanes& lanes) {
  with_type(p.shape.dtype, [&](auto type) {
    using T = decltype(type);
    const T *x = static_cast<const T*>(p.x), *other = static_cast<const T*>(p.other);
    T* sum = static_cast<T*>(p.sum);
    const float* bias = lanes.offset;
    sum_moments(run, lanes, [=](int64_t at, int64_t lane, int count) MMVTO_BODY {
      return store(sum + at, load(x + at, count) + (load(other + at, count) + load(bias + lane)), count);
    });
  });
}

void normalize(const Forward& p, const Run& run, const Lanes& lanes) {
  specialize(p, [&](auto type, auto silu) {
    using T = decltype(type);
    const T* x = static_cast<const T*>(p.x);
    T* y = static_cast<T*>(p.y);
    for_each_vector(run.first, run.first + run.count, run.period, [=](int64_t at, int64_t lane, int count) MMVTO_BODY {
      const Floats centered = load(x + at, count) - load(lanes.center + lane);
      store(y + at, activate_at<T, silu>(centered, lanes, lane).value, count);
    });
  });
}

void gradient_sums(const Backward& p, const Run& run, const Lanes& lanes) {
  specialize(p, p.y, [&](auto type, auto silu, auto rebuilds) {
    using T = decltype(type);
    const T *x = static_cast<const T*>(p.x), *grad_y = static_cast<const T*>(p.grad_y);
    T* y = static_cast<T*>(p.y);
    const int64_t block = kBlockPeriods * run.period, end = run.first + run.count;
    for (int64_t first = run.first; first < end; first += block) {
      clear_block(run, lanes);
      for_each_vector(first, lesser(first + block, end), run.period,
                      [=](int64_t at, int64_t lane, int count) MMVTO_BODY {
                        const Floats centered = load(x + at, count) - load(lanes.center + lane);
                        const auto activation = activate_at<T, silu>(centered, lanes, lane);
                        const Floats dz = first_lanes(load(grad_y + at, count) * activation.derivative, count);
                        accumulate(lanes.first_block + lane, dz);
                        accumulate(lanes.second_block + lane, dz * centered);
                        if (rebuilds) store(y + at, activation.value, count);
                      });
      for (int64_t lane = 0; lane < run.period; ++lane) {
        lanes.first_sum[lane] += lanes.first_block[lane];
        lanes.second_sum[lane] += lanes.second_block[lane];
      }
    }
  });
}

void write_input_gradient(const Backward& p, const Run& run, const Lanes& lanes) {
  specialize(p, p.grad_residual, [&](auto type, auto silu, auto has_residual) {
    using T = decltype(type);
    const T *x = static_cast<const T*>(p.x), *grad_y = static_cast<const T*>(p.grad_y);
    const T* grad_residual = static_cast<const T*>(p.grad_residual);
    T* grad_x = static_cast<T*>(p.grad_x);
    for_each_vector(run.first, run.first + run.count, run.period, [=](int64_t at, int64_t lane, int count) MMVTO_BODY {
      const Floats centered = load(x + at, count) - load(lanes.center + lane);
      const Floats dz = load(grad_y + at, count) * activate_at<T, silu>(centered, lanes, lane).derivative;
      const Floats dx =
          input_gradient(dz, centered, load(lanes.gain + lane), load(lanes.slope + lane), load(lanes.intercept + lane));
      store(grad_x + at, has_residual ? dx + load(grad_residual + at, count) : dx, count);
    });
  });
}

}  // namespace

// The build names these after the instruction set.
const Sweeps MMVTO_TABLE{moments, add, normalize, gradient_sums, write_input_gradient};

}  // namespace mmvto::norm::cpu
