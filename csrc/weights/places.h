// Where single floats lie in the packed layout, and how they are read and written.
#pragma once

#include <algorithm>

#include "core/matrix.h"

namespace forerun {

// The inputs of a line, in a format of floats.
template <Format kFormat>
constexpr int kLineInputs = kStep / kCodingOf<kFormat>.bits;

// Where, in consecutive lines, an output's weight for an input lies.
template <Format kFormat>
constexpr int byte_of(int lane, int input) {
  if (kFormat == Format::f32) return input * kCacheLine + lane * 4;
  if (kFormat == Format::f16) return (input * kPanel + lane) * 2;
  constexpr int kSize = kCodingOf<kFormat>.bits / 8;
  return ((input / 2 * kPanel + lane) * 2 + input % 2) * kSize;
}

template <Format kFormat>
uint8_t* place_of(const Matrix& matrix, int output, int input) {
  const int byte = byte_of<kFormat>(output % kPanel, input % kLineInputs<kFormat>);
  return matrix.line(output / kPanel, input / kLineInputs<kFormat>) + byte;
}

template <Format kFormat>
float read_float(const uint8_t* from) {
  if (kFormat == Format::f32) return load<float>(from);
  if (kFormat == Format::fp8) return from_half((*from & 0x80) << 8 | (*from & 0x7f) << 7) * 256;
  const auto bits = load<uint16_t>(from);
  return kFormat == Format::f16 ? from_half(bits) : from_bfloat(bits);
}

template <Format kFormat>
void write_float(uint8_t* to, float value) {
  if (kFormat == Format::f32) return store(to, value);
  if (kFormat == Format::bf16) return store(to, to_bfloat(value));
  store(to, to_half(std::clamp(value, -kLargestHalf, kLargestHalf)));
}

}  // namespace forerun
