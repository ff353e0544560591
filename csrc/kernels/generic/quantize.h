// Quantization at load. Lanes are outputs, so 16 groups are fitted at once.
#pragma once

#include "kernels/generic/vectors.h"

namespace forerun {
namespace {

FORERUN_INLINE Floats reciprocal_or_zero(Floats x) { return abs(x) > 1e-30f ? 1.f / x : Floats{}; }

// Each lane's weight of the largest magnitude, with its sign.
FORERUN_INLINE Floats extreme(const Floats (&weights)[kBlock]) {
  Floats found{};
  for (Floats weight : weights) found = abs(weight) > abs(found) ? weight : found;
  return found;
}

// An error in a large weight does more harm, so each counts by sqrt(its square + the mean square).
// `unit` keeps the squares within range.
FORERUN_INLINE void weigh(const Floats (&weights)[kBlock], Floats unit, Floats (&stakes)[kBlock]) {
  Floats total{};
  for (int i = 0; i < kBlock; ++i) {
    stakes[i] = weights[i] * unit * (weights[i] * unit);
    total += stakes[i];
  }
  for (Floats& stake : stakes) {
    stake += total * (1.f / kBlock);
    for (int lane = 0; lane < kLanes; ++lane) stake[lane] = __builtin_sqrtf(stake[lane]);
  }
}

// Tries several places for the extreme weight around code -8, clipping it in some, and keeps
// the least-squares scale of the rounding that leaves the smallest error.
FORERUN_INLINE Floats search_int4_scale(const Floats (&weights)[kBlock]) {
  const Floats unit = reciprocal_or_zero(extreme(weights));
  Floats stakes[kBlock];
  weigh(weights, unit, stakes);
  Floats best_scale{};
  Floats best_fit{};
  for (float place = 6.8f; place < 9.3f; place += 0.2f) {
    const Floats inverse = unit * -place;
    Floats correlation{};
    Floats energy{};
    for (int i = 0; i < kBlock; ++i) {
      const Floats code = round(clamp(weights[i] * inverse, -8.f, 7.f));
      correlation = multiply_add(code * stakes[i], weights[i], correlation);
      energy = multiply_add(code * stakes[i], code, energy);
    }
    const Floats scale = correlation * reciprocal_or_zero(energy);
    const Floats fit = scale * correlation;  // the squared error is a constant less this
    best_scale = fit > best_fit ? scale : best_scale;
    best_fit = max(fit, best_fit);
  }
  return best_scale;
}

void quantize(const float* source, Format format, uint8_t* scales, uint8_t* lines) {
  const bool nibbles = format == Format::int4;
  const float centre = nibbles ? 8.f : 128.f;
  for (int lane = 0; lane < kPanel; lane += kLanes) {
    Floats weights[kBlock];
    for (int i = 0; i < kBlock; ++i) weights[i] = load<Floats>(source + i * kPanel + lane);

    const Floats scale = nibbles ? search_int4_scale(weights) : extreme(weights) / -centre;
    store_halves(scales + lane * 2, clamp(scale, -kLargestHalf, kLargestHalf));
    const Floats inverse = reciprocal_or_zero(load_halves(scales + lane * 2));

    uint8_t* line = lines + lane * 4;
    for (int first = 0; first < kBlock; first += line_inputs(format), line += kCacheLine) {
      Words packed{};
      for (int i = 0; i < line_inputs(format); ++i) {
        const Floats code = round(clamp(weights[first + i] * inverse, -centre, centre - 1));
        packed |= Words(to_ints(code + centre)) << (8 * (i % 4) + 4 * (i / 4));
      }
      store(line, packed);
    }
  }
}

}  // namespace
}  // namespace forerun
