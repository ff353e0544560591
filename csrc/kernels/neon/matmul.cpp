// The matrix kernel for NEON with the dot product extension, with and without i8mm.
#include "kernels/neon/primitives.h"
// The generic kernels are written against those.
#include "kernels/generic/matmul.h"

namespace forerun {
namespace {

constexpr int kTileRows = 6;  // 24 sums, 4 weights and an activation in 32 registers

// sdot takes signed bytes on both sides. A code below 128 already is one, and flipping the top bit
// of the others subtracts their zero.
template <Format kFormat, int kRun>
struct SignedQuads : IntegerDot<kFormat, kTileRows, kRun> {
  using Base = IntegerDot<kFormat, kTileRows, kRun>;
  static constexpr int kUnpackedShift = Base::kCoding.largest > 127 ? 128 : 0;
  static constexpr int kShift = kUnpackedShift ? kUnpackedShift : Base::kShift;

  template <int kPart>
  static FORERUN_INLINE Ints unpack(const StepLines<kFormat>& lines, int vector) {
    return Ints(unpack_quad<kFormat, kPart>(lines, vector) ^ kUnpackedShift * kEachByte);
  }

  static FORERUN_INLINE Ints add(Ints sum, Ints weights, const int8_t* x) {
    return vdotq_s32(sum, int8x16_t(weights), int8x16_t(splat_word(x)));
  }
};

struct Neon {
  static constexpr int kPanelsAtOnce = 1;
  static constexpr int kFloatRows = kTileRows;
  using Bf16Dot = FloatDot<Format::bf16, kFloatRows>;
  using Fp8Dot = FloatDot<Format::fp8, kFloatRows>;
  template <Format kFormat, int kRun>
  using ByteDot = SignedQuads<kFormat, kRun>;
};

#if defined(__linux__)
// smmla multiplies 8 inputs of two rows by those of two outputs. The sums are sdot's, so sdot takes
// the tiles that have a row left over.
template <Format kFormat, int kRun>
struct SignedOctets : SignedQuads<kFormat, kRun> {
  using Quads = SignedQuads<kFormat, kRun>;
  static constexpr int kParts = kQuads / 2;
  static constexpr int kRowsAtOnce = 2;
  template <int kPanels, int kRows>
  using TileFor =
      Tile<std::conditional_t<kRows == 4 || kRows == 6, SignedOctets, Quads>, kPanels, kRows>;

  // Each has [2 outputs][8 inputs].
  struct Octets {
    Ints low, high;
  };

  template <int kPart>
  static FORERUN_INLINE Octets unpack(const StepLines<kFormat>& lines, int vector) {
    const Ints first = Quads::template unpack<2 * kPart>(lines, vector);
    const Ints second = Quads::template unpack<2 * kPart + 1>(lines, vector);
    return {vzip1q_s32(first, second), vzip2q_s32(first, second)};
  }

  // In assembly, since a compiler that was allowed i8mm might use it in the other table too.
  static FORERUN_INLINE void add(Ints& low, Ints& high, Octets weights, const int8_t* first,
                                 const int8_t* second) {
    const int8x16_t x = vcombine_s8(vld1_s8(first), vld1_s8(second));
    __asm__(".arch_extension i8mm\n smmla %0.4s, %2.16b, %3.16b\n smmla %1.4s, %2.16b, %4.16b"
            : "+&w"(low), "+w"(high)
            : "w"(x), "w"(weights.low), "w"(weights.high));
  }

  // Between a vector for each row, and one of [2 rows][2 outputs] for each half of the outputs.
  static FORERUN_INLINE void exchange(Ints& a, Ints& b) {
    const auto first = int64x2_t(a), second = int64x2_t(b);
    a = Ints(vzip1q_s64(first, second));
    b = Ints(vzip2q_s64(first, second));
  }
};

struct I8mm : Neon {
  template <Format kFormat, int kRun>
  using ByteDot = SignedOctets<kFormat, kRun>;
};
#endif

}  // namespace

const MatmulKernel& neon_matmul(const Layout& layout, bool exact) {
  return choose_matmul<Neon>(layout, exact);
}

#if defined(__linux__)
const MatmulKernel& i8mm_matmul(const Layout& layout, bool exact) {
  return choose_matmul<I8mm>(layout, exact);
}
#endif

}  // namespace forerun
