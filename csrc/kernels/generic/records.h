// Activations, converted once for each matrix product into the form that its dot reads.
#pragma once

#include <type_traits>

#include "kernels/generic/dots.h"

namespace forerun {
namespace {

template <class Dot>
constexpr bool kRoundsInputs = std::is_integral_v<typename Dot::Input>;

// kStep consecutive activations of one row.
template <class Dot, int kStep, bool kScaled = is_integer(Dot::kFormat)>
struct Record {
  typename Dot::Input values[kStep];
};

template <class Dot, int kStep>
struct Record<Dot, kStep, true> {
  typename Dot::Input values[kStep];
  float scale;       // activation = scale * value
  float total;       // the sum of the activations, which the weights' offset multiplies
  float correction;  // -centre * total: integer dots multiply codes that are not centred
  float padding;
};

// What a block's scale must map to 127: its largest magnitude, or that of a pair's sum too.
template <class Dot>
FORERUN_INLINE float largest_in(const float* block) {
  using Pairs = uint64_t __attribute__((vector_size(kVectorBytes)));
  Floats largest{};
  for (int i = 0; i < kBlock; i += kLanes) {
    const Floats x = load<Floats>(block + i);
    largest = max(largest, abs(x));
    if constexpr (Dot::kBoundsPairs) {
      largest = max(largest, abs(x + Floats(Pairs(x) << 32 | Pairs(x) >> 32)));
    }
  }
  return max_lanes(largest);
}

template <class Dot, int kStep>
FORERUN_INLINE void round_record(const float* x, float largest, Record<Dot, kStep>& record) {
  constexpr float kLimit = 127;
  const float inverse = largest > 1e-30f ? kLimit / largest : 0.f;
  Floats total{};
  for (int i = 0; i < kStep; i += kLanes) {
    const Floats rounded = round(clamp(load<Floats>(x + i) * inverse, -kLimit, kLimit));
    store_bytes(record.values + i, to_ints(rounded));
    total += rounded;
  }
  record.scale = largest / kLimit;
  record.total = sum_lanes(total) * record.scale;
  record.correction = -Dot::kCentre * record.total;
}

template <class Dot, int kStep>
FORERUN_INLINE void copy_record(const float* x, Record<Dot, kStep>& record) {
  if constexpr (std::is_same_v<typename Dot::Input, Bfloat>) {
    for (int i = 0; i < kStep; ++i) record.values[i].bits = to_bfloat(x[i]);
  } else {
    std::memcpy(record.values, x, sizeof(record.values));
  }
  if constexpr (is_integer(Dot::kFormat)) {
    Floats total{};
    for (int i = 0; i < kStep; i += kLanes) total += load<Floats>(x + i);
    record.total = sum_lanes(total);
  }
}

template <class Dot, int kStep>
void prepare(const float* row, const Matrix& matrix, void* records, int stride) {
  const int inputs = matrix.layout.inputs;
  auto* record = static_cast<Record<Dot, kStep>*>(records);
  for (int start = 0; start < matrix.layout.padded_inputs; start += kBlock) {
    const float* block = row + start;
    float gathered[kBlock];
    if (matrix.permutation || start + kBlock > inputs) {
      for (int i = start; i < start + kBlock; ++i) {
        const bool padding = i >= inputs;
        gathered[i - start] = padding ? 0.f : row[matrix.permutation ? matrix.permutation[i] : i];
      }
      block = gathered;
    }
    if (matrix.layout.balanced) {
      const uint8_t* factors = matrix.data + matrix.layout.balance_start + start * sizeof(float);
      for (int i = 0; i < kBlock; i += kLanes) {
        store(gathered + i, load<Floats>(block + i) * load<Floats>(factors + i * sizeof(float)));
      }
      block = gathered;
    }
    for (int i = 0; i < kBlock; i += kStep, record += stride) {
      if constexpr (kRoundsInputs<Dot>) {
        round_record<Dot, kStep>(block + i, largest_in<Dot>(block), *record);
      } else {
        copy_record<Dot, kStep>(block + i, *record);
      }
    }
  }
}

}  // namespace
}  // namespace forerun
