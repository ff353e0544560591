// The primitives in plain C++.
#pragma once

#define FORERUN_VECTOR_BYTES 16
#include "kernels/generic/vectors.h"

namespace forerun {
namespace {

FORERUN_INLINE Floats multiply_add(Floats a, Floats b, Floats addend) { return a * b + addend; }

FORERUN_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
FORERUN_INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }

FORERUN_INLINE Floats load_halves(const void* from) {
  using Halves = uint16_t __attribute__((vector_size(kLanes * 2)));
  const Words bits = __builtin_convertvector(load<Halves>(from), Words);
  const Floats magnitude = Floats((bits & 0x7fffu) << 13) * 0x1p112f;  // as in from_half
  return Floats(Words(magnitude) | (bits & 0x8000u) << 16);
}

FORERUN_INLINE void store_halves(void* to, Floats values) {
  for (int lane = 0; lane < kLanes; ++lane) {
    store(static_cast<uint16_t*>(to) + lane, to_half(values[lane]));
  }
}

FORERUN_INLINE Ints load_bytes(const int8_t* from) {
  return Ints{from[0], from[1], from[2], from[3]};
}

FORERUN_INLINE void store_bytes(int8_t* to, Ints values) {
  for (int lane = 0; lane < kLanes; ++lane) to[lane] = static_cast<int8_t>(values[lane]);
}

FORERUN_INLINE void store_past_caches(float* to, Floats values) { store(to, values); }

FORERUN_INLINE bool any_above(Floats values, Floats threshold) {
  const Ints above = values > threshold;
  return above[0] | above[1] | above[2] | above[3];
}

FORERUN_INLINE Words translate_bytes(Words indices, const uint8_t* table) {
  using Bytes = uint8_t __attribute__((vector_size(kVectorBytes)));
  auto bytes = Bytes(indices);
  for (int i = 0; i < kVectorBytes; ++i) bytes[i] = table[bytes[i]];
  return Words(bytes);
}

template <int kEntries>
FORERUN_INLINE void look_up(const uint16_t* table, Words& first, Words& second) {
  look_up_by_lane(table, first);
  look_up_by_lane(table, second);
}

}  // namespace
}  // namespace forerun
