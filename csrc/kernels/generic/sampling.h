// The sampler's scans over a whole vocabulary.
#pragma once

#include "kernels/generic/vectors.h"
#include "kernels/kernels.h"

namespace forerun {
namespace {

FORERUN_INLINE Ints lane_numbers() {
  Ints numbers{};
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

int next_above(const float* x, int start, int count, float threshold) {
  int i = start;
  while (i + kLanes <= count && !any_above(load<Floats>(x + i), splat(threshold))) i += kLanes;
  while (i < count && !(x[i] > threshold)) ++i;
  return i;
}

// The order of the sum is fixed, so a lower rank never gets a smaller result.
float mass_before(const float* weights, int count, float weight, int token) {
  constexpr int kChains = 4;
  const Floats own = splat(weight);
  Floats sums[kChains] = {};
  Ints tokens = lane_numbers();
  auto add = [&](Floats& sum, Floats some) {
    // The bits of floats that are not negative order as the floats do. Ties go to the lower id.
    sum += Ints(some) > Ints(own) + (tokens < token) ? some : Floats{};
    tokens += kLanes;
  };
  int i = 0;
  for (; i + kChains * kLanes <= count; i += kChains * kLanes) {
    FORERUN_UNROLL
    for (int chain = 0; chain < kChains; ++chain) {
      add(sums[chain], load<Floats>(weights + i + chain * kLanes));
    }
  }
  for (; i < count; i += kLanes) add(sums[0], load_some(weights + i, count - i, 0));
  return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

int next_contender(const float* weights, int start, int count, float floor, float bar,
                   uint64_t counter) {
  using Longs = uint64_t __attribute__((vector_size(kVectorBytes)));
  // A little low, so that no rounding rules out a token that the exact test would let in.
  const float unit = bar * 0x1.ffffp-32f;
  Longs even{};  // the counters of the even lanes
  for (int pair = 0; pair < kLanes / 2; ++pair) even[pair] = counter + (start + 2 * pair) * kGolden;
  int i = start;
  for (; i + kLanes <= count; i += kLanes, even += kLanes * kGolden) {
    const Floats some = load<Floats>(weights + i);
    if (!any_above(some, splat(floor))) continue;
    const Longs high_halves = stir(even) >> 32 | (stir(even + kGolden) & 0xffffffff00000000);
    const Floats least = max(to_floats(Ints(Words(high_halves) >> 1)) * unit, splat(floor));
    if (!any_above(some, least)) continue;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (some[lane] > least[lane]) return i + lane;
    }
  }
  return next_above(weights, i, count, floor);
}

}  // namespace
}  // namespace forerun
