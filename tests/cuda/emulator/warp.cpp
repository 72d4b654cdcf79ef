// The fragment maps are those of the PTX manual, in its terms. tests/cuda/test_fragment_maps.py holds them
// against CUTLASS's.
#include "warp.h"

#include <algorithm>
#include <cmath>

#include "dtype.h"

namespace emulator {
namespace {

using mmvto::bit_cast;

// Calls `run(lanes)` once for the warp, where `lanes[l]` is lane l's `own`.
template <class Operands, void (*run)(Operands* const*)>
void together(Operands& own) {
  run_in_warp([](void* const* lanes) { run(reinterpret_cast<Operands* const*>(lanes)); }, &own);
}

struct Shuffle {
  uint32_t* words;
  int count, source;
};

void run_shuffle(Shuffle* const* lanes) {
  for (int word = 0; word < lanes[0]->count; ++word) {
    uint32_t offered[kWarpLanes];
    for (int lane = 0; lane < kWarpLanes; ++lane) offered[lane] = lanes[lane]->words[word];
    for (int lane = 0; lane < kWarpLanes; ++lane) lanes[lane]->words[word] = offered[lanes[lane]->source];
  }
}

void run_ballot(uint32_t* const* lanes) {
  uint32_t votes = 0;
  for (int lane = 0; lane < kWarpLanes; ++lane) votes |= *lanes[lane] << lane;
  for (int lane = 0; lane < kWarpLanes; ++lane) *lanes[lane] = votes;
}

struct Access {
  uintptr_t address;
  int bytes;
};

// The 32 banks serve 128 bytes at a time: a whole warp's words, or 8 lanes' vectors, which for ldmatrix are one part.
// Lanes that want different words from one bank take turns, and each turn after the first is a conflict.
void count_conflicts(Access* const* lanes) {
  const int bytes = std::max(lanes[0]->bytes, 4), phase_lanes = 128 / bytes;
  ++counts().shared_accesses;
  for (int first = 0; first < kWarpLanes; first += phase_lanes) {
    int most_turns = 1;
    uint8_t turns[32] = {};
    for (int lane = first; lane < first + phase_lanes; ++lane) {
      const uintptr_t unit = lanes[lane]->address / bytes;
      const auto same = [&](const Access* other) { return other->address / bytes == unit; };
      uint8_t& bank_turns = turns[unit % phase_lanes];
      if (unit == 0 || (bank_turns > 0 && std::any_of(lanes + first, lanes + lane, same))) continue;
      most_turns = std::max<int>(most_turns, ++bank_turns);
    }
    counts().bank_conflicts += most_turns - 1;
  }
}

struct MatrixLoad {
  uint16_t row[8];
  bool transpose;
  uint32_t* parts;
};

// Lanes 8·p to 8·p + 7 name the rows of matrix p. Each group of four lanes gets a row, or with .trans a column.
void run_matrix_load(MatrixLoad* const* lanes) {
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    const int group = lane >> 2, first = 2 * (lane % 4);
    for (int part = 0; part < 4; ++part) {
      const auto element = [&](int at) -> uint32_t {
        return lanes[0]->transpose ? lanes[8 * part + at]->row[group] : lanes[8 * part + group]->row[at];
      };
      lanes[lane]->parts[part] = element(first + 1) << 16 | element(first);
    }
  }
}

struct Mma {
  float* c;
  const uint32_t* a;
  uint32_t b[2];
};

// Each multiplication is exact. Tensor cores cut their sums off rather than round them, and so does this.
template <class T>
void run_mma(Mma* const* lanes) {
  const auto element = [](const uint32_t* pairs, int i) { return to_float(T{uint16_t(pairs[i / 2] >> i % 2 * 16)}); };
  double a[16][16], b[16][8], sums[16][8] = {};
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    const int group = lane >> 2, in_group = lane % 4;
    for (int i = 0; i < 8; ++i) {
      const bool upper = i < 2 || (4 <= i && i < 6);
      a[upper ? group : group + 8][in_group * 2 + (i & 1) + (i < 4 ? 0 : 8)] = element(lanes[lane]->a, i);
    }
    for (int i = 0; i < 4; ++i) b[in_group * 2 + (i & 1) + (i < 2 ? 0 : 8)][group] = element(lanes[lane]->b, i);
  }
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < 16; ++k) {
      for (int column = 0; column < 8; ++column) sums[row][column] += a[row][k] * b[k][column];
    }
  }
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    const int group = lane >> 2, in_group = lane % 4;
    float* const c = lanes[lane]->c;
    for (int i = 0; i < 4; ++i) c[i] = truncated(c[i] + sums[i < 2 ? group : group + 8][in_group * 2 + (i & 1)], 1);
  }
  ++counts().mmas;
}

}  // namespace

void shuffle(uint32_t* words, int count, int source) {
  Shuffle own{words, count, source};
  together<Shuffle, run_shuffle>(own);
}

uint32_t ballot(bool vote) {
  uint32_t own = vote;
  together<uint32_t, run_ballot>(own);
  return own;
}

void note_shared_access(const void* address, int bytes) {
  Access own{reinterpret_cast<uintptr_t>(address), bytes};
  together<Access, count_conflicts>(own);
}

void distribute_rows(const uint4& row, bool transpose, uint32_t* parts) {
  MatrixLoad own{{}, transpose, parts};
  __builtin_memcpy(own.row, &row, sizeof row);
  together<MatrixLoad, run_matrix_load>(own);
}

void mma(bool bfloat16, float* c, const uint32_t* a, uint32_t b0, uint32_t b1) {
  Mma own{c, a, {b0, b1}};
  if (bfloat16) return together<Mma, run_mma<mmvto::BFloat16>>(own);
  together<Mma, run_mma<mmvto::Float16>>(own);
}

float truncated(double exact, int ulps) {
  const float value = float(bit_cast<double>(bit_cast<uint64_t>(exact) & -(uint64_t(ulps) << 29)));
  return std::fpclassify(value) == FP_SUBNORMAL ? 0 : value;
}

}  // namespace emulator
