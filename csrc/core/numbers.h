// Scalar helpers. They have internal linkage, so that a copy compiled for a wide instruction
// set can never be linked into code that runs on every processor.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace forerun {

constexpr int kCacheLine = 64;

template <class To, class From>
static inline To reinterpret(From from) {
  static_assert(sizeof(To) == sizeof(From));
  return __builtin_bit_cast(To, from);
}

// Into the second-level cache. The first level has too few miss buffers to look far ahead.
static inline void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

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

constexpr float kLargestHalf = 65504.0f;

static inline float from_bfloat(uint16_t bits) { return reinterpret<float>(uint32_t{bits} << 16); }

// Rounds to nearest, ties to even.
static inline uint16_t to_bfloat(float value) {
  const uint32_t bits = reinterpret<uint32_t>(value);
  return static_cast<uint16_t>((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
}

// Finite values only. Multiplying by 2^112 moves the exponent's bias and handles subnormals too.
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
