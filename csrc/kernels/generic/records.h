// Activations, converted once for each matrix product into the form that its dot reads.
#pragma once

#include <type_traits>

#include "kernels/generic/dots.h"

namespace forerun {
namespace {

template <class Dot>
constexpr bool kRoundsInputs = std::is_integral_v<typename Dot::Input>;

// Integer multipliers need one activation scale for their whole superblock.
template <class Dot>
constexpr bool kInSuperblocks = kCodingOf<Dot::kFormat>.scaling == Scaling::multipliers;

// One row's activations in a step.
template <class Dot, bool kScaled = is_integer(Dot::kFormat)>
struct Record {
  typename Dot::Input values[Dot::kInputs];
};

template <class Dot>
struct Record<Dot, true> {
  typename Dot::Input values[kStep];
  float scale;  // activation = scale * value
  struct Run {
    int32_t start;     // of the dot's sum
    float total;       // of the activations, or in a superblock of the values
    float correction;  // (the dot's shift - the format's zero) * total
  } runs[kStep / Dot::kRun];
};

// What a scale must map to 127: the largest magnitude, or that of a pair's sum too.
template <class Dot>
FORERUN_INLINE float largest_in(const float* x, int count) {
  using Pairs = uint64_t __attribute__((vector_size(kVectorBytes)));
  Floats largest{};
  for (int i = 0; i < count; i += kLanes) {
    const Floats some = load<Floats>(x + i);
    largest = max(largest, abs(some));
    if constexpr (Dot::kBoundsPairs) {
      largest = max(largest, abs(some + Floats(Pairs(some) << 32 | Pairs(some) >> 32)));
    }
  }
  return max_lanes(largest);
}

// `totals` are a run's values, summed by lane.
template <class Dot>
FORERUN_INLINE int32_t start_of(Floats totals, float total) {
  constexpr int kFactor = Dot::kUnpackedShift - Dot::kShift;
  if constexpr (!Dot::kSplitsSums || kFactor == 0) return kFactor * static_cast<int>(total);
  for (int lane = 0; lane < kLanes; lane += 4) totals[lane] = totals[lane + 1] = 0;
  const auto high = static_cast<int>(sum_lanes(totals));
  const int low = static_cast<int>(total) - high;
  return static_cast<int32_t>(static_cast<uint32_t>(kFactor * high) << 16 |
                              (kFactor * low & 0xffff));
}

template <class Dot>
FORERUN_INLINE void round_record(const float* x, float largest, Record<Dot>& record) {
  constexpr float kLimit = 127;
  const float inverse = largest > 1e-30f ? kLimit / largest : 0.f;
  record.scale = largest / kLimit;
  for (int start = 0; start < kStep; start += Dot::kRun) {
    Floats totals{};
    for (int i = start; i < start + Dot::kRun; i += kLanes) {
      const Floats rounded = round(clamp(load<Floats>(x + i) * inverse, -kLimit, kLimit));
      store_bytes(record.values + i, to_ints(rounded));
      totals += rounded;
    }
    const float sum = sum_lanes(totals);
    const float total = kInSuperblocks<Dot> ? sum : sum * record.scale;
    record.runs[start / Dot::kRun] = {start_of<Dot>(totals, sum), total,
                                      (Dot::kShift - Dot::kCoding.zero) * total};
  }
}

template <class Dot>
FORERUN_INLINE void copy_record(const float* x, Record<Dot>& record) {
  if constexpr (std::is_same_v<typename Dot::Input, Bfloat>) {
    for (int i = 0; i < Dot::kInputs; ++i) record.values[i].bits = to_bfloat(x[i]);
  } else {
    std::memcpy(record.values, x, sizeof(record.values));
  }
  if constexpr (is_integer(Dot::kFormat)) {
    for (int start = 0; start < kStep; start += Dot::kRun) {
      Floats total{};
      for (int i = start; i < start + Dot::kRun; i += kLanes) total += load<Floats>(x + i);
      record.runs[start / Dot::kRun].total = sum_lanes(total);
    }
  }
}

// Some of a row's activations as the packed weights expect them: in place, or in `spare`.
const float* arrange(const float* row, const Matrix& matrix, int start, int count, float* spare) {
  const int inputs = matrix.layout.inputs;
  const float* arranged = row + start;
  if (matrix.permutation || start + count > inputs) {
    for (int i = start; i < start + count; ++i) {
      spare[i - start] = i >= inputs ? 0.f : row[matrix.permutation ? matrix.permutation[i] : i];
    }
    arranged = spare;
  }
  if (!matrix.layout.balanced) return arranged;
  const uint8_t* factors = matrix.data + matrix.layout.balance_start + start * sizeof(float);
  for (int i = 0; i < count; i += kLanes) {
    store(spare + i, load<Floats>(arranged + i) * load<Floats>(factors + i * sizeof(float)));
  }
  return spare;
}

template <class Dot>
void prepare(const float* row, const Matrix& matrix, void* records, int stride) {
  auto* record = static_cast<Record<Dot>*>(records);
  for (int start = 0; start < matrix.layout.padded_inputs; start += kSuperblock) {
    const int count = smaller(kSuperblock, matrix.layout.padded_inputs - start);
    float spare[kSuperblock];
    const float* x = arrange(row, matrix, start, count, spare);
    float largest = 0;
    if constexpr (kInSuperblocks<Dot>) largest = largest_in<Dot>(x, count);
    for (int i = 0; i < count; i += Dot::kInputs, record += stride) {
      if constexpr (kRoundsInputs<Dot>) {
        if constexpr (!kInSuperblocks<Dot>) largest = largest_in<Dot>(x + i, kStep);
        round_record<Dot>(x + i, largest, *record);
      } else {
        copy_record<Dot>(x + i, *record);
      }
    }
  }
}

}  // namespace
}  // namespace forerun
