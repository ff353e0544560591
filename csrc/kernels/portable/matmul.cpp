// The matrix kernel in fp32, for any processor.
#include "kernels/portable/primitives.h"
// The generic kernels are written against those.
#include "kernels/generic/matmul.h"

namespace forerun {
namespace {

struct Portable {
  static constexpr int kPanelsAtOnce = 1;
  static constexpr int kFloatRows = 2;  // 8 sums, 4 weights and a product in 16 registers
  using Bf16Dot = FloatDot<Format::bf16, kFloatRows>;
  using Fp8Dot = FloatDot<Format::fp8, kFloatRows>;
};

}  // namespace

const MatmulKernel& portable_matmul(const Layout& layout, bool exact) {
  return choose_matmul<Portable>(layout, exact);
}

}  // namespace forerun
