// A "dot" says how one weight format meets one activation type. The matrix kernel is written
// once against it:
//
//   Input          the activations' type: float, Bfloat or int8_t
//   Sum            the accumulator, one lane an output
//   kFormat        the weights' format
//   kParts         how many operands a packed line unpacks into, or in int6 a run's three lines
//   kRows          the most rows whose sums fit the registers
//   kResidentRows  for integer weights, the most whose scaled totals fit beside them
//   unpack         one vector of outputs of one part of a line; `unpack_run` in int6
//   add            sum += operand . this part's activations
//   widen          a Sum as floats
//
// The dots here compute in fp32 and serve every instruction set.
#pragma once

#include "kernels/generic/vectors.h"

namespace forerun {
namespace {

struct Bfloat {
  uint16_t bits;
};

using RunLines = const uint8_t* [kRunLines];

// The six-bit codes of four inputs of a run, one in each byte.
FORERUN_INLINE Words six_bit_quad(const RunLines& lines, int quad, int vector) {
  auto words = [&](int line) { return load<Words>(lines[line] + vector * kVectorBytes); };
  if (quad < kRunLines) return words(quad) & 0x3f3f3f3fu;
  return (words(0) >> 6 & 0x03030303u) | (words(1) >> 4 & 0x0c0c0c0cu) |
         (words(2) >> 2 & 0x30303030u);
}

template <Format kWeights, int kMostRows>
struct FloatDot {
  using Input = float;
  using Sum = Floats;
  static constexpr Format kFormat = kWeights;
  static constexpr int kParts = kFormat == Format::int6 ? kRun : line_inputs(kFormat);
  static constexpr int kRows = kMostRows;
  static constexpr int kResidentRows = kRows / 2;

  static FORERUN_INLINE Floats unpack(const uint8_t* line, int part, int vector) {
    if constexpr (kFormat == Format::f16) {
      return load_halves(line + (part * kPanel + vector * kLanes) * 2);
    }
    const Words words = load<Words>(line + vector * kVectorBytes);
    if constexpr (kFormat == Format::bf16) {
      return Floats(part == 0 ? words << 16 : words & 0xffff0000u);
    } else if constexpr (kFormat == Format::int8) {
      return to_floats(Ints((words >> (8 * part)) & 0xffu)) - 128.f;
    } else if constexpr (kFormat == Format::int4) {
      return to_floats(Ints((words >> (8 * (part % 4) + 4 * (part / 4))) & 0xfu)) - 8.f;
    } else {
      return Floats(words);
    }
  }

  static FORERUN_INLINE Floats unpack_run(const RunLines& lines, int part, int vector) {
    return to_floats(Ints(six_bit_quad(lines, part / 4, vector) >> (part % 4 * 8) & 0xffu)) - 32.f;
  }

  static FORERUN_INLINE Floats add(Floats sum, Floats weights, const float* x) {
    return multiply_add(weights, splat(*x), sum);
  }

  static FORERUN_INLINE Floats widen(Floats sum) { return sum; }
};

// The common part of dots over unsigned codes and integer activations.
template <Format kWeights, int kMostRows>
struct IntegerDot {
  using Input = int8_t;
  using Sum = Ints;
  static constexpr Format kFormat = kWeights;
  static constexpr int kParts = kFormat == Format::int6 ? kRun / 4 : 8 / bits_of(kFormat);
  static constexpr float kCentre = 1 << (bits_of(kFormat) - 1);  // of what `unpack` gives
  static constexpr bool kBoundsPairs = false;                    // see largest_in
  static constexpr int kRows = kMostRows;
  static constexpr int kResidentRows = kRows / 2;

  // Bytes as they lie, or the low and then the high nibbles.
  static FORERUN_INLINE Ints unpack(const uint8_t* line, int part, int vector) {
    const Words words = load<Words>(line + vector * kVectorBytes);
    if constexpr (kFormat == Format::int8) return Ints(words);
    return Ints((words >> (4 * part)) & 0x0f0f0f0fu);
  }

  static FORERUN_INLINE Ints unpack_run(const RunLines& lines, int part, int vector) {
    return Ints(six_bit_quad(lines, part, vector));
  }

  static FORERUN_INLINE Floats widen(Ints sum) { return to_floats(sum); }
};

}  // namespace
}  // namespace forerun
