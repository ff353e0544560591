// Quantization at load. Lanes are outputs, so 16 groups are fitted at once.
#pragma once

#include "kernels/generic/vectors.h"

namespace forerun {
namespace {

FORERUN_INLINE Floats reciprocal_or_zero(Floats x) { return abs(x) > 1e-30f ? 1.f / x : Floats{}; }

// Each lane's weight of the largest magnitude, with its sign.
FORERUN_INLINE Floats extreme(const Floats (&weights)[kStep]) {
  Floats found{};
  for (Floats weight : weights) found = abs(weight) > abs(found) ? weight : found;
  return found;
}

// An error in a large weight does more harm, so each counts by sqrt(its square + the mean square).
// `unit` keeps the squares within range.
FORERUN_INLINE void weigh(const Floats (&weights)[kStep], Floats unit, Floats (&stakes)[kStep]) {
  Floats total{};
  for (int i = 0; i < kStep; ++i) {
    stakes[i] = weights[i] * unit * (weights[i] * unit);
    total += stakes[i];
  }
  for (Floats& stake : stakes) {
    stake += total * (1.f / kStep);
    for (int lane = 0; lane < kLanes; ++lane) stake[lane] = __builtin_sqrtf(stake[lane]);
  }
}

// Tries several places for the extreme weight around code -8, clipping it in some, and keeps
// the least-squares scale of the rounding that leaves the smallest error.
FORERUN_INLINE Floats search_int4_scale(const Floats (&weights)[kStep]) {
  const Floats unit = reciprocal_or_zero(extreme(weights));
  Floats stakes[kStep];
  weigh(weights, unit, stakes);
  Floats best_scale{};
  Floats best_fit{};
  for (float place = 6.8f; place < 9.3f; place += 0.2f) {
    const Floats inverse = unit * -place;
    Floats correlation{};
    Floats energy{};
    for (int i = 0; i < kStep; ++i) {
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

// Rounds a step to multiples of `scale`.
FORERUN_INLINE void store_codes(const Floats (&weights)[kStep], Floats scale, int bits,
                                uint8_t* lines) {
  const float zero = 1 << (bits - 1);
  const int line_inputs = kStep / bits;
  const Floats inverse = reciprocal_or_zero(scale);
  for (int line = 0; line < bits; ++line) {
    Words packed{};
    for (int i = 0; i < line_inputs; ++i) {
      const Floats code = round(clamp(weights[line * line_inputs + i] * inverse, -zero, zero - 1));
      packed |= Words(to_ints(code + zero)) << (8 * (i % 4) + 4 * (i / 4));
    }
    store(lines + line * kCacheLine, packed);
  }
}

void quantize(const float* source, int inputs, Format format, uint8_t* header, uint8_t* lines) {
  const int steps = inputs / kStep;
  for (int vector = 0; vector < kPanelVectors; ++vector) {
    const int lane = vector * kLanes;
    Floats weights[kSuperblockSteps][kStep];
    Floats wanted[kSuperblockSteps];
    Floats largest{};
    for (int step = 0; step < steps; ++step) {
      for (int i = 0; i < kStep; ++i) {
        weights[step][i] = load<Floats>(source + (step * kStep + i) * kPanel + lane);
      }
      wanted[step] = format == Format::int8 ? extreme(weights[step]) / -128.f
                                            : search_int4_scale(weights[step]);
      largest = max(abs(wanted[step]), largest);
    }
    // Below this an f16 has too few bits, and the multipliers make up for it.
    constexpr float kLeastScale = 0x1p-20f;
    const Floats scale =
        format == Format::int4_k ? max(largest / 127.f, splat(kLeastScale)) : wanted[0];
    store_halves(header + lane * 2, clamp(scale, -kLargestHalf, kLargestHalf));
    const Floats stored = load_halves(header + lane * 2);

    if (format == Format::int8) {
      store_codes(weights[0], stored, 8, lines + lane * 4);
      continue;
    }
    for (int step = 0; step < steps; ++step) {
      Floats multiplier = splat(1);
      if (format == Format::int4_k) {
        multiplier = round(clamp(wanted[step] / stored, -127.f, 127.f));
        uint8_t* field = header + multipliers_start(kCodingOf<Format::int4_k>, step);
        store_bytes(reinterpret_cast<int8_t*>(field) + lane, to_ints(multiplier));
      }
      store_codes(weights[step], stored * multiplier, 4, lines + step * 4 * kCacheLine + lane * 4);
    }
  }
}

}  // namespace
}  // namespace forerun
