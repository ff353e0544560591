// Keyed noise: a pure function of (seed, output position, token id).
//
// Sampling is Gumbel-max without the logarithms. Each token gets an exponential variate, its
// "time", and the one with the largest weight / time is the sample, with probability proportional
// to its weight. A drafter that uses the same noise tends to pick the same token.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/numbers.h"

namespace forerun {

class Noise {
 public:
  static constexpr double kLeastUniform = 0x1p-33;

  Noise(uint64_t seed, uint64_t position) : key_(scramble(scramble(seed) + position)) {}

  // In (0, 1), and never above the token's time: most tokens are ruled out by this alone.
  double uniform(int token) const {
    return static_cast<double>(scramble(key_ + token * kGolden) >> 32) * 0x1p-32 + kLeastUniform;
  }

  static double time(double uniform) { return -std::log1p(-uniform); }

  // Token t's noise is stirred from this plus t * kGolden.
  uint64_t counter() const { return key_ + kGolden; }

 private:
  static uint64_t scramble(uint64_t x) {
    x = stir(x + kGolden);
    return x ^ (x >> 31);
  }

  uint64_t key_;
};

}  // namespace forerun
