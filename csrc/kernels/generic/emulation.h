// VNNI's one instruction in plain C++, for the instruction sets that test builds emulate.
#pragma once

#include <cstdint>

namespace forerun {

// Each lane adds four products of an unsigned byte of `a` and a signed byte of `b`.
template <class Vector>
static __attribute__((noinline)) Vector emulate_byte_quads(Vector sum, Vector a, Vector b) {
  for (unsigned lane = 0; lane < sizeof(Vector) / 4; ++lane) {
    for (int shift = 0; shift < 32; shift += 8) {
      sum[lane] += static_cast<uint8_t>(a[lane] >> shift) * static_cast<int8_t>(b[lane] >> shift);
    }
  }
  return sum;
}

}  // namespace forerun
