// Keyed noise: a pure function of (seed, output position, token id).
//
// Sampling is a race. Each token draws an exponential time and divides it by its weight; the
// shortest wins, with probability proportional to its weight. This is the Gumbel-max trick
// without the logarithms. A drafter that runs the same race tends to find the same winner.
#pragma once

#include <cmath>
#include <cstdint>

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

 private:
  static constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;

  // The SplitMix64 generator's step (Steele, Lea and Flood, 2014).
  static uint64_t scramble(uint64_t x) {
    x += kGolden;
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
    x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
    return x ^ (x >> 31);
  }

  uint64_t key_;
};

}  // namespace forerun
