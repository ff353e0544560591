// Scalar helpers. They have internal linkage, so that a copy compiled for a wide instruction
// set can never be linked into code that runs on every processor.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace forerun {

constexpr int kCacheLine = 64;
constexpr int kLineFloats = kCacheLine / sizeof(float);

template <class To, class From>
static inline To reinterpret(From from) {
  static_assert(sizeof(To) == sizeof(From));
  return __builtin_bit_cast(To, from);
}

// Prefetches into the second-level cache. The first has too few miss buffers to look far ahead.
static inline void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

// Prefetches a run of floats. One head's part of a long prompt's rows lies in pieces too far apart
// for the hardware to foresee.
static inline void prefetch_floats(const float* from, int count) {
  for (int i = 0; i < count; i += kLineFloats) prefetch(from + i);
}

template <class T>
static inline T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

template <class T>
static inline void store(void* to, T value) {
  std::memcpy(to, &value, sizeof(T));
}

static constexpr int ceil_div(int value, int unit) { return (value + unit - 1) / unit; }
static constexpr int round_up(int value, int unit) { return ceil_div(value, unit) * unit; }
static constexpr int smaller(int a, int b) { return a < b ? a : b; }

// The SplitMix64 generator (Steele, Lea and Flood, 2014) adds this to a counter and stirs the sum.
constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;

// All but the generator's last step, which keeps the top 31 bits. For integers or their vectors.
template <class Bits>
static inline Bits stir(Bits x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  return (x ^ (x >> 27)) * 0x94d049bb133111eb;
}

constexpr float kLargestHalf = 65504.0f;

static inline float from_bfloat(uint16_t bits) { return reinterpret<float>(uint32_t{bits} << 16); }

// Rounds to nearest, ties to even.
static inline uint16_t to_bfloat(float value) {
  const uint32_t bits = reinterpret<uint32_t>(value);
  return static_cast<uint16_t>((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
}

// Widens a finite f16. Multiplying by 2^112 moves the exponent's bias and handles subnormals too.
static inline float from_half(uint16_t bits) {
  const float magnitude = reinterpret<float>(uint32_t{bits & 0x7fffu} << 13) * 0x1p112f;
  return bits & 0x8000 ? -magnitude : magnitude;
}

// Rounds to nearest, ties to even. |value| must not exceed kLargestHalf.
static inline uint16_t to_half(float value) {
  const uint32_t sign = (reinterpret<uint32_t>(value) >> 16) & 0x8000;
  const uint32_t bits = reinterpret<uint32_t>(__builtin_fabsf(value) * 0x1p-112f);
  return static_cast<uint16_t>(sign | ((bits + 0xfff + ((bits >> 13) & 1)) >> 13));
}

}  // namespace forerun
