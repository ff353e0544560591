// Kernels of the layers that keep a state: short convolutions, Gated DeltaNet and Mamba-2.
//
// Lanes are columns of the state, so no horizontal sum is needed. Each column's sums run down the
// key's dimensions in order, whichever kernel makes them.
#pragma once

#include <utility>

#include "core/prefetch.h"
#include "kernels/generic/rowwise.h"

namespace forerun {
namespace {

constexpr int kStripVectors = kStrip / kLanes;

void convolve(const float* const* inputs, int taps, const float* weights, size_t stride,
              const float* bias, Activation activation, int count, const float* upcoming,
              float* out) {
  for (int i = 0; i < count; i += kStrip) {
    Floats sums[kStripVectors] = {};
    FORERUN_NO_UNROLL
    for (int tap = 0; tap < taps; ++tap) {
      FORERUN_UNROLL
      for (int part = 0; part < kStripVectors; ++part) {
        const int column = i + part * kLanes;
        sums[part] = multiply_add(load<Floats>(inputs[tap] + column),
                                  load<Floats>(weights + tap * stride + column), sums[part]);
      }
    }
    FORERUN_UNROLL
    for (int part = 0; part < kStripVectors; ++part) {
      const int column = i + part * kLanes;
      if (upcoming && part * kLanes % kLineFloats == 0) {
        prefetch(upcoming + column);
        prefetch(out + stride + column);
      }
      if (bias) sums[part] += load<Floats>(bias + column);
      store(out + column, activated(activation, sums[part]));
    }
  }
}

void copy_past_caches(const float* from, int count, float* to) {
  for (int i = 0; i < count; i += kLanes) store_past_caches(to + i, load<Floats>(from + i));
}

void recall(const StripStep& step) {
  const char* upcoming = step.upcoming;
  Floats sums[kStripVectors] = {};
  for (ptrdiff_t d = 0; d < step.key_dim; ++d, upcoming += step.upcoming_stride) {
    prefetch_stream(upcoming, step.to_first_level);
    FORERUN_UNROLL
    for (int part = 0; part < kStripVectors; ++part) {
      const Floats state = load<Floats>(step.from + d * kStrip + part * kLanes);
      sums[part] = multiply_add(state, splat(step.key[d]), sums[part]);
    }
  }
  FORERUN_UNROLL
  for (int part = 0; part < kStripVectors; ++part) store(step.recalled + part * kLanes, sums[part]);
}

// One sweep decays the strip, updates it, answers the query, and recalls the next token's key.
template <bool kKeeps, bool kSaves, bool kAnswers, bool kRecalls>
void sweep(const StripStep& given) {
  const StripStep step = given;  // a copy, which the stores cannot be taken to change
  Floats changes[kStripVectors];
  FORERUN_UNROLL
  for (int part = 0; part < kStripVectors; ++part) {
    Floats change = load<Floats>(step.value + part * kLanes);
    if (step.recalled) change -= load<Floats>(step.recalled + part * kLanes) * step.decay;
    changes[part] = change * step.gain;
  }

  const char* upcoming = step.upcoming;
  Floats answers[kStripVectors] = {};
  Floats recalled[kStripVectors] = {};
  for (ptrdiff_t d = 0; d < step.key_dim; ++d, upcoming += step.upcoming_stride) {
    prefetch_stream(upcoming, step.to_first_level);
    const Floats key = splat(step.key[d]);
    const Floats query = kAnswers ? splat(step.query[d]) : Floats{};
    const Floats next_key = kRecalls ? splat(step.next_key[d]) : Floats{};
    FORERUN_UNROLL
    for (int part = 0; part < kStripVectors; ++part) {
      const ptrdiff_t at = d * kStrip + part * kLanes;
      const Floats state =
          multiply_add(key, changes[part], load<Floats>(step.from + at) * step.decay);
      if constexpr (kKeeps) store(step.to + at, state);
      if constexpr (kSaves) store_past_caches(step.save + at, state);
      if constexpr (kAnswers) answers[part] = multiply_add(state, query, answers[part]);
      if constexpr (kRecalls) recalled[part] = multiply_add(state, next_key, recalled[part]);
    }
  }

  FORERUN_UNROLL
  for (int part = 0; part < kStripVectors; ++part) {
    const int lane = part * kLanes;
    if constexpr (kRecalls) store(step.recalled + lane, recalled[part]);
    if (kAnswers && lane < step.columns) {
      const Floats value = load<Floats>(step.value + lane);
      store_some(step.out + lane, step.columns - lane,
                 multiply_add(value, splat(step.skip), answers[part]));
    }
  }
}

template <int... kCases>
FORERUN_INLINE void choose_sweep(const StripStep& step, std::integer_sequence<int, kCases...>) {
  static constexpr void (*kSweeps[])(const StripStep&) = {
      sweep<(kCases & 1) != 0, (kCases & 2) != 0, (kCases & 4) != 0, (kCases & 8) != 0>...};
  const int writes = (step.to ? 1 : 0) + (step.save ? 2 : 0);
  kSweeps[writes + (step.query ? 4 : 0) + (step.next_key ? 8 : 0)](step);
}

void advance(const StripStep& step) { choose_sweep(step, std::make_integer_sequence<int, 16>()); }

}  // namespace
}  // namespace forerun
