// The matrix kernel for NEON with the dot product extension.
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

}  // namespace

const MatmulKernel& neon_matmul(const Layout& layout, bool exact) {
  return choose_matmul<Neon>(layout, exact);
}

}  // namespace forerun
