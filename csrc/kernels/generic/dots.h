// A "dot" says how one weight format meets one activation type. The matrix kernel is written
// once against it:
//
//   Input          the activations' type: float, Bfloat or int8_t
//   Sum            the accumulator, one lane an output
//   kFormat        the weights' format
//   kInputs        of a step
//   kRun           the inputs that share a scale, and so a Sum
//   kParts         how many operands a step unpacks into
//   kRows          the most rows whose sums fit the registers
//   kResidentRows  for weights with scales, the most whose scaled totals fit beside them
//   kRowsAtOnce    that one instruction multiplies: 1 or 2
//   unpack         one vector of outputs of one part
//   add            sum += operand . this part's activations
//   widen          a Sum as floats
//
// The dots here compute in fp32 and serve every instruction set, or are the base of one's own.
#pragma once

#include "kernels/generic/unpack.h"

namespace forerun {
namespace {

struct Bfloat {
  uint16_t bits;
};

template <Format kWeights, int kMostRows, int kRunInputs = kStep>
struct FloatDot {
  using Input = float;
  using Sum = Floats;
  static constexpr Format kFormat = kWeights;
  static constexpr int kInputs = is_plain_float(kFormat) ? 8 : kStep;  // a line or two a stream
  static constexpr int kRun = smaller(kRunInputs, kInputs);
  static constexpr int kParts = kInputs;
  static constexpr int kRows = kMostRows;
  static constexpr int kResidentRows = kRows / 2;
  static constexpr int kRowsAtOnce = 1;

  template <int kPart>
  static FORERUN_INLINE Floats unpack(const StepLines<kFormat>& lines, int vector) {
    if constexpr (kFormat == Format::f32) {
      return Floats(lines.words(kPart, vector));
    } else if constexpr (kFormat == Format::f16) {
      return header_halves(lines[kPart / 2] + kPart % 2 * kPanel * 2, vector);
    } else if constexpr (kFormat == Format::bf16) {
      const Words words = lines.words(kPart / 2, vector);
      return Floats(kPart % 2 == 0 ? words << 16 : words & 0xffff0000u);
    } else if constexpr (kFormat == Format::fp8) {
      using Shorts = int16_t __attribute__((vector_size(kLanes * 2)));
      using Pairs = uint16_t __attribute__((vector_size(kLanes * 2)));
      const auto pairs =
          load<Pairs>(lines[kPart / 4] + (kPart / 2 % 2 * kPanel + vector * kLanes) * 2);
      const Pairs halves = Pairs(Shorts(kPart % 2 ? pairs : pairs << 8) >> 1) & 0xbf80;
      return load_halves(&halves);
    } else {
      static_assert(kFormat == Format::int8);
      return to_floats(Ints(lines.words(kPart / 4, vector) >> kPart % 4 * 8 & 0xffu)) - 128.f;
    }
  }

  static FORERUN_INLINE Floats add(Floats sum, Floats weights, const float* x) {
    return multiply_add(weights, splat(*x), sum);
  }

  static FORERUN_INLINE Floats widen(Floats sum) { return sum; }
};

// The common part of dots over unsigned codes and integer activations. A run's sum is that of
// (code - kShift) * activation, since it starts from -kShift times the activations' total.
//
// Some instructions are quicker on sums of 16 bits. `kShortTerms` is how many of a run's products
// such a sum would have to hold, or 0 if the dot has no use for it.
template <Format kWeights, int kMostRows, int kRunInputs, int kShortTerms = 0>
struct IntegerDot {
  using Input = int8_t;
  using Sum = Ints;
  static constexpr Format kFormat = kWeights;
  static constexpr const Coding& kCoding = kCodingOf<kFormat>;
  static constexpr int kInputs = kStep;
  static constexpr int kRun = kRunInputs;
  static constexpr int kParts = kQuads;
  static constexpr int kRows = kMostRows;
  static constexpr int kResidentRows = kRows / 2;
  static constexpr int kRowsAtOnce = 1;
  static constexpr bool kBoundsPairs = false;  // see largest_in
  static constexpr bool kSplitsSums = false;   // each half of a lane sums one pair of every quad
  static constexpr int kUnpackedShift = 0;     // the part of kShift that `unpack` has subtracted

  template <int kBy>
  static constexpr bool kFitsShort =
      kShortTerms > 0 &&
      (kCoding.largest - smaller(kBy, kCoding.largest - kBy)) * 127 * kShortTerms <= INT16_MAX;
  // What is left of the zero is subtracted in floats, where that costs nothing more.
  static constexpr int kFreeShift =
      kCoding.scaling == Scaling::multipliers && !kCoding.offsets ? kCoding.zero : 0;
  static constexpr int kCentre = kCoding.zero ? kCoding.zero : (kCoding.largest + 1) / 2;
  static constexpr int kShift =
      !kFitsShort<kFreeShift> && kFitsShort<kCentre> ? kCentre : kFreeShift;
  static constexpr bool kShort = kFitsShort<kShift>;

  template <int kPart>
  static FORERUN_INLINE Ints unpack(const StepLines<kFormat>& lines, int vector) {
    return Ints(unpack_quad<kFormat, kPart>(lines, vector));
  }

  static FORERUN_INLINE Floats widen(Ints sum) { return to_floats(sum); }

  // For `Scaling::multipliers`: whole += sum * multiplier, which `factor_of` has prepared.
  static FORERUN_INLINE Ints factor_of(Ints multiplier) { return multiplier; }
  static FORERUN_INLINE Ints add_multiple(Ints whole, Ints sum, Ints factor) {
    return whole + sum * factor;
  }
};

// With VNNI, one instruction multiplies the low halves of two lanes and adds them to a third.
template <Format kFormat, int kRows, int kRun>
struct VnniDot : IntegerDot<kFormat, kRows, kRun,
                            kCodingOf<kFormat>.scaling == Scaling::multipliers ? kRun : 0> {
  static FORERUN_INLINE Ints factor_of(Ints multiplier) {
    const bool may_be_negative = !kCodingOf<kFormat>.offsets;
    return VnniDot::kShort && may_be_negative ? multiplier & 0xffff : multiplier;
  }
};

}  // namespace
}  // namespace forerun
