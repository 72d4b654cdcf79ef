// What one thread does. The loops work on copies of the problem, as a store of bytes might alias the original.
#include "quantize/cpu.h"
#include "simd.h"

namespace mmvto::quantize {
namespace {

constexpr float kLevels = 255, kLeastStep = 1e-30f, kLeastPeak = 1e-20f;  // so that reciprocals stay finite
constexpr float kInfinity = __builtin_inff();

// `codes` are from 0 to 255, and are rounded here.
MMVTO_INLINE void store_codes(uint8_t* to, const Floats& codes, int count) {
  uint8_t bytes[kLanes];
  uint8_t* const target = count < kLanes ? bytes : to;
#if defined(__AVX512F__)
  for (int i = 0; i < kRegisters; ++i) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(target) + i, _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(codes.part[i])));
  }
#elif defined(__AVX2__)
  const auto pair = [&](int i) MMVTO_BODY {
    return _mm256_packs_epi32(_mm256_cvtps_epi32(codes.part[i]), _mm256_cvtps_epi32(codes.part[i + 1]));
  };
  const __m256i in_order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);  // packing works within each half
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(target),
                      _mm256_permutevar8x32_epi32(_mm256_packus_epi16(pair(0), pair(2)), in_order));
#else
  const Floats shifted = codes + kRounder;
  for (int i = 0; i < kLanes; ++i) target[i] = uint8_t(Words(shifted.part[i / kRegisterLanes])[i % kRegisterLanes]);
#endif
  if (count < kLanes) memcpy(to, bytes, count);
}

MMVTO_INLINE Floats load_codes(const uint8_t* from, int count) {
  uint8_t padded[kLanes] = {};
  if (count < kLanes) from = static_cast<uint8_t*>(memcpy(padded, from, count));
  return by_register([&](int i) MMVTO_BODY -> Register {
    const uint8_t* bytes = from + i * kRegisterLanes;
#if defined(__AVX512F__)
    return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes))));
#elif defined(__AVX2__)
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(bytes))));
#else
    return Register{float(bytes[0]), float(bytes[1]), float(bytes[2]), float(bytes[3])};
#endif
  });
}

// `channels` is a power of two, up to a vector's lanes.
MMVTO_INLINE Floats repeated(const float* values, int channels) {
  if (channels == 1) return *values;
  float lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = values[i & (channels - 1)];
  return load(lanes);
}

// Lane by lane. An inf or a NaN leaves the greatest NaN for good, and with it the step and all that is decoded.
struct Extremes {
  Floats least = kInfinity, greatest = -kInfinity;

  MMVTO_INLINE void include(const Floats& x) {
    least = by_register([&](int i) MMVTO_BODY { return x.part[i] < least.part[i] ? x.part[i] : least.part[i]; });
    greatest = greater(x, greatest) + x * 0;
  }

  // Each lane gets those of all its channel's lanes among the first `count`.
  MMVTO_INLINE void merge_lanes(int count, int channels) {
    float leasts[kLanes], greatests[kLanes];
    store(leasts, least), store(greatests, greatest);
    for (int channel = 0; channel < channels; ++channel) {
      float low = kInfinity, high = -kInfinity, poison = 0;
      for (int i = channel; i < count; i += channels) {
        low = leasts[i] < low ? leasts[i] : low, high = greatests[i] > high ? greatests[i] : high;
        poison += greatests[i] * 0;
      }
      leasts[channel] = low, greatests[channel] = high + poison;
    }
    least = repeated(leasts, channels), greatest = repeated(greatests, channels);
  }
};

struct Grid {
  Floats least, step, per_step;

  Grid() = default;
  MMVTO_INLINE explicit Grid(const Extremes& of) : least(of.least), step((of.greatest - of.least) / kLevels) {
    per_step = by_register([&](int i) MMVTO_BODY { return step.part[i] > kLeastStep ? 1 / step.part[i] : 0; });
  }

  MMVTO_INLINE Floats code_of(const Floats& x) const { return (x - least) * per_step; }
};

// A lane is a channel.
template <class T>
void encode_rows(const T* values, uint8_t* codes, int64_t stride, Tile tile) {
  Extremes extremes[kTileChannels / kLanes];
  Grid grids[kTileChannels / kLanes];
  for (int64_t pixel = 0; pixel < tile.pixels; ++pixel) {
    for_each_vector(tile.channels, [&](int64_t at, int count) MMVTO_BODY {
      extremes[at / kLanes].include(load(values + pixel * stride + at, count));
    });
  }
  for_each_vector(tile.channels, [&](int64_t at, int count) MMVTO_BODY {
    const Grid& grid = grids[at / kLanes] = Grid(extremes[at / kLanes]);
    store(tile.least + at, grid.least, count), store(tile.step + at, grid.step, count);
  });
  for (int64_t row = 0; row < tile.pixels * stride; row += stride) {
    for_each_vector(tile.channels, [&](int64_t at, int count) MMVTO_BODY {
      store_codes(codes + row + at, grids[at / kLanes].code_of(load(values + row + at, count)), count);
    });
  }
}

// A vector holds several whole pixels of so many channels. One channel of a contiguous map is such a tile.
template <class T>
MMVTO_INLINE void encode_flat(const T* values, uint8_t* codes, int64_t size, int channels, float* least, float* step) {
  Extremes extremes;
  if (size < kLanes) extremes.include(load(values, int(size)));
  // The last vector overlaps the one before, since padding would count as values.
  for (int64_t at = 0; size >= kLanes && at < size; at += kLanes) {
    extremes.include(load(values + lesser(at, size - kLanes)));
  }
  extremes.merge_lanes(int(lesser(size, kLanes)), channels);
  const Grid grid(extremes);
  store(least, grid.least, channels), store(step, grid.step, channels);
  for_each_vector(size, [&](int64_t at, int count)
                            MMVTO_BODY { store_codes(codes + at, grid.code_of(load(values + at, count)), count); });
}

template <class T>
void encode_tile(const Problem p, Tile tile) {
  const T* values = static_cast<const T*>(p.values) + tile.offset;
  uint8_t* codes = p.codes + tile.offset;
  if (!p.channels_last) {
    for (int64_t channel = 0, row = 0; channel < tile.channels; ++channel, row += p.pixels) {
      encode_flat(values + row, codes + row, tile.pixels, 1, tile.least + channel, tile.step + channel);
    }
  } else if (kLanes % p.channels == 0) {
    encode_flat(values, codes, tile.pixels * p.channels, int(p.channels), tile.least, tile.step);
  } else {
    encode_rows(values, codes, p.channels, tile);
  }
}

template <class T>
void decode_tile(const Problem p, Tile tile) {
  T* values = static_cast<T*>(p.values) + tile.offset;
  const uint8_t* codes = p.codes + tile.offset;
  const auto decode = [&](int64_t at, int count, const Floats& least, const Floats& step)
                          MMVTO_BODY { store(values + at, least + step * load_codes(codes + at, count), count); };
  const auto decode_flat = [&](int64_t first, int64_t size, const Floats& least, const Floats& step) MMVTO_BODY {
    for_each_vector(size, [&](int64_t at, int count) MMVTO_BODY { decode(first + at, count, least, step); });
  };
  if (!p.channels_last) {
    for (int64_t channel = 0; channel < tile.channels; ++channel) {
      decode_flat(channel * p.pixels, tile.pixels, tile.least[channel], tile.step[channel]);
    }
  } else if (kLanes % p.channels == 0) {
    decode_flat(0, tile.pixels * p.channels, repeated(tile.least, int(p.channels)),
                repeated(tile.step, int(p.channels)));
  } else {
    for (int64_t row = 0; row < tile.pixels * p.channels; row += p.channels) {
      for_each_vector(tile.channels, [&](int64_t at, int count) MMVTO_BODY {
        decode(row + at, count, load(tile.least + at, count), load(tile.step + at, count));
      });
    }
  }
}

// A few rows at a time, so that their extremes stay in registers and their memory is read nearly in order.
template <class T>
void column_extremes(const Scan scan, int64_t first, int64_t end, float* least) {
  constexpr int64_t kRows = 8;
  float* const greatest = least + scan.columns;
  for (int64_t top = first; top < end; top += kRows) {
    const T* values = static_cast<const T*>(scan.values) + top * scan.columns;
    const int64_t rows = lesser(kRows, end - top);
    float factors[kRows];
    for (int64_t row = 0; row < rows; ++row) factors[row] = scan.peaks ? 1 / scan.peaks[top + row] : 1;
    for_each_vector(scan.columns, [&](int64_t at, int count) MMVTO_BODY {
      Extremes extremes;
      if (top > first) extremes = {load(least + at, count), load(greatest + at, count)};
      for (int64_t row = 0; row < rows; ++row)
        extremes.include(load(values + row * scan.columns + at, count) * factors[row]);
      store(least + at, extremes.least, count), store(greatest + at, extremes.greatest, count);
    });
  }
}

template <class T>
void row_grid(const Scan scan, int64_t sample) {
  Extremes extremes{0, 0};
  for (int64_t row = sample * scan.rows; row < (sample + 1) * scan.rows; ++row) {
    const T* values = static_cast<const T*>(scan.values) + row * scan.columns;
    for_each_vector(scan.columns, [&](int64_t at, int count) MMVTO_BODY {
      extremes.include(load(values + at, count) * (scan.peaks ? load(scan.peaks + at, count) : 1));
    });
  }
  extremes.merge_lanes(kLanes, 1);
  const float below = -extremes.least.part[0][0], above = extremes.greatest.part[0][0];
  const auto at_least = [](float value, float least) MMVTO_BODY { return value < least ? least : value; };  // or NaN
  const float step = at_least((above + below) / (kLevels - 1), kLeastStep), per_step = 1 / step;
  float* const grid = scan.results + sample;
  grid[kPerStep * scan.samples] = per_step, grid[kZero * scan.samples] = __builtin_ceilf(below * per_step);
  grid[kStep * scan.samples] = step, grid[kPeak * scan.samples] = at_least(at_least(above, below), kLeastPeak);
}

}  // namespace

#define MMVTO_WITH_TYPE(kernel) \
  [](const auto& p, auto... rest) { with_type(p.dtype, [&](auto type) { kernel<decltype(type)>(p, rest...); }); }

// The build names these after the instruction set.
const TileKernels MMVTO_TABLE{MMVTO_WITH_TYPE(encode_tile), MMVTO_WITH_TYPE(decode_tile),
                              MMVTO_WITH_TYPE(column_extremes), MMVTO_WITH_TYPE(row_grid)};

}  // namespace mmvto::quantize
