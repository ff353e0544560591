// Vector types and arithmetic at the width of the including instruction set.
//
// Each instruction set's primitives.h defines FORERUN_VECTOR_BYTES, includes this file, and then
// defines the primitives declared here. All of generic/ has internal linkage and uses nothing
// from the standard library that the linker could share between instruction sets.
#pragma once

#include <utility>

#include "core/matrix.h"

#if defined(FORERUN_EMULATING)
#define FORERUN_INLINE inline  // such builds are for checking, and compile faster so
#else
#define FORERUN_INLINE inline __attribute__((always_inline))
#endif
#define FORERUN_UNROLL _Pragma("GCC unroll 16")
#define FORERUN_NO_UNROLL _Pragma("GCC unroll 1")

namespace forerun {
namespace {

using Floats = float __attribute__((vector_size(FORERUN_VECTOR_BYTES)));
using Ints = int32_t __attribute__((vector_size(FORERUN_VECTOR_BYTES)));
using Words = uint32_t __attribute__((vector_size(FORERUN_VECTOR_BYTES)));

constexpr int kVectorBytes = FORERUN_VECTOR_BYTES;
constexpr int kLanes = kVectorBytes / 4;
constexpr int kPanelVectors = kPanel / kLanes;
constexpr float kInfinity = __builtin_inff();

// The primitives.
FORERUN_INLINE Floats multiply_add(Floats a, Floats b, Floats addend);
FORERUN_INLINE Floats max(Floats a, Floats b);  // b if either is NaN
FORERUN_INLINE Floats min(Floats a, Floats b);
FORERUN_INLINE Floats load_halves(const void* from);
FORERUN_INLINE void store_halves(void* to, Floats values);
FORERUN_INLINE Ints load_bytes(const int8_t* from);
FORERUN_INLINE void store_bytes(int8_t* to, Ints values);  // each from -127 to 127
FORERUN_INLINE bool any_above(Floats values, Floats threshold);
// Replaces each byte, which is below 16, by that entry of a table of 16 bytes.
FORERUN_INLINE Words translate_bytes(Words indices, const uint8_t* table);
// Replaces each lane of both vectors by that entry of a table, two bytes past which may be read.
template <int kEntries>
FORERUN_INLINE void look_up(const uint16_t* table, Words& first, Words& second);
// A non-temporal store to an aligned address, where the processor has one.
FORERUN_INLINE void store_past_caches(float* to, Floats values);

// Subtracting zero keeps every bit, so the compiler emits a bare broadcast.
FORERUN_INLINE Floats splat(float value) { return value - Floats{}; }
FORERUN_INLINE Ints splat_word(const void* from) { return load<int32_t>(from) - Ints{}; }

// `look_up` for a processor that has no gather.
FORERUN_INLINE void look_up_by_lane(const uint16_t* table, Words& indices) {
  FORERUN_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) indices[lane] = table[indices[lane]];
}

// NaN becomes `low`.
FORERUN_INLINE Floats clamp(Floats x, float low, float high) {
  return min(max(x, splat(low)), splat(high));
}
FORERUN_INLINE Floats abs(Floats x) { return Floats(Words(x) & 0x7fffffffu); }
FORERUN_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
FORERUN_INLINE Ints to_ints(Floats x) { return __builtin_convertvector(x, Ints); }

// Adding 1.5 * 2^23 pushes the fraction out of a float, for |x| below 2^22.
constexpr float kRounder = 0x1.8p23f;
FORERUN_INLINE Floats round(Floats x) { return (x + kRounder) - kRounder; }

// Exchanges the lanes that lie kWidth apart. Compilers make one shuffle of this.
template <int kWidth, int... kLane>
FORERUN_INLINE Floats swap_lanes(Floats x, std::integer_sequence<int, kLane...>) {
  return Floats{x[kLane ^ kWidth]...};
}

// Combines the two halves of the lanes, then those of the result, until one lane is left.
template <int kWidth = kLanes / 2, class Combine>
FORERUN_INLINE float fold_lanes(Floats x, const Combine& combine) {
  x = combine(swap_lanes<kWidth>(x, std::make_integer_sequence<int, kLanes>()), x);
  if constexpr (kWidth > 1) return fold_lanes<kWidth / 2>(x, combine);
  return x[0];
}

FORERUN_INLINE float sum_lanes(Floats x) {
  return fold_lanes(x, [](Floats a, Floats b) { return a + b; });
}

FORERUN_INLINE float max_lanes(Floats x) {
  return fold_lanes(x, [](Floats a, Floats b) { return max(a, b); });
}

// Loads up to a vector's worth of `available` floats; the other lanes hold `fill`.
FORERUN_INLINE Floats load_some(const float* from, int available, float fill) {
  if (available >= kLanes) [[likely]]
    return load<Floats>(from);
  Floats values = splat(fill);
  FORERUN_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) {
    if (lane < available) values[lane] = from[lane];
  }
  return values;
}

FORERUN_INLINE void store_some(float* to, int available, Floats values) {
  if (available >= kLanes) [[likely]]
    return store(to, values);
  FORERUN_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) {
    if (lane < available) to[lane] = values[lane];
  }
}

// e^x within 2 units in the last place. Exactly 0 below -87, so that masked logits weigh nothing.
FORERUN_INLINE Floats exp(Floats x) {
  constexpr float kLog2E = 1.44269504f;
  constexpr float kLn2High = 0.693359375f;  // few bits, so that its multiples are exact
  constexpr float kLn2Low = -2.12194440e-4f;
  constexpr float kTaylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f};

  const Floats bounded = clamp(x, -87.f, 88.f);
  const Floats shifted = multiply_add(bounded, splat(kLog2E), splat(kRounder + 127));
  const Floats twos = shifted - (kRounder + 127);
  Floats rest = multiply_add(twos, splat(-kLn2High), bounded);
  rest = multiply_add(twos, splat(-kLn2Low), rest);
  Floats series = splat(1.f / 5040);
  FORERUN_UNROLL
  for (float coefficient : kTaylor) series = multiply_add(series, rest, splat(coefficient));
  const Floats result = series * Floats(Words(shifted) << 23);  // times 2^twos
  return x < -87.f ? Floats{} : result;
}

}  // namespace
}  // namespace forerun
