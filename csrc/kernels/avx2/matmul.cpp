// The matrix kernel for AVX2, with and without AVX-VNNI.
#include "kernels/avx2/primitives.h"
// The generic kernels are written against those.
#include "kernels/generic/emulation.h"
#include "kernels/generic/matmul.h"

namespace forerun {
namespace {

// Integer addition is associative, and a compiler that regroups a long sum runs out of
// registers. This keeps each addition where it is written.
FORERUN_INLINE Ints pinned(Ints sum) {
  __asm__ volatile("" : "+x"(sum));
  return sum;
}

FORERUN_INLINE Ints multiply_shorts(Ints a, Ints b) {
  return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}

FORERUN_INLINE Ints add_halves(Ints x) { return multiply_shorts(x, Ints(_mm256_set1_epi16(1))); }

// 12 sums, 2 weights and an activation in 16 registers. On Zen 3, six rows take 16% less time so
// than in two tiles.
constexpr int kTileRows = 6;

// vpmaddubsw adds two products in 16 bits. Where a run's sums fit, they stay in 16 bits.
template <Format kFormat, int kRun>
struct BytePairs : IntegerDot<kFormat, kTileRows, kRun, kRun / 2> {
  static constexpr bool kSplitsSums = BytePairs::kShort;
  // 255 * 2 * 127 would saturate. So activations are scaled until neighbours sum to at most 128,
  // which costs about a third of a bit.
  static constexpr bool kBoundsPairs = kCodingOf<kFormat>.largest > 127;

  static FORERUN_INLINE Ints add(Ints sum, Ints weights, const int8_t* x) {
    const __m256i pairs = _mm256_maddubs_epi16(__m256i(weights), __m256i(splat_word(x)));
    if constexpr (kSplitsSums) return pinned(Ints(_mm256_add_epi16(__m256i(sum), pairs)));
    return pinned(sum + add_halves(Ints(pairs)));
  }

  static FORERUN_INLINE Floats widen(Ints sum) {
    return to_floats(kSplitsSums ? add_halves(sum) : sum);
  }

  static FORERUN_INLINE Ints factor_of(Ints multiplier) {
    constexpr Words kLowHalves = {0x01000100, 0x05040504, 0x09080908, 0x0d0c0d0c,
                                  0x01000100, 0x05040504, 0x09080908, 0x0d0c0d0c};
    if constexpr (!kSplitsSums) return multiplier;
    return Ints(_mm256_shuffle_epi8(__m256i(multiplier), __m256i(kLowHalves)));
  }

  static FORERUN_INLINE Ints add_multiple(Ints whole, Ints sum, Ints factor) {
    return whole + (kSplitsSums ? multiply_shorts(sum, factor) : sum * factor);
  }
};

struct Avx2 {
  static constexpr int kPanelsAtOnce = 1;
  static constexpr int kFloatRows = kTileRows;
  using Bf16Dot = FloatDot<Format::bf16, kFloatRows>;
  using Fp8Dot = FloatDot<Format::fp8, kFloatRows>;
  template <Format kFormat, int kRun>
  using ByteDot = BytePairs<kFormat, kRun>;
};

template <Format kFormat, int kRun>
struct ByteQuads : VnniDot<kFormat, kTileRows, kRun> {
  static FORERUN_INLINE Ints add(Ints sum, Ints weights, const int8_t* x) {
#if defined(FORERUN_EMULATING)
    return emulate_byte_quads(sum, weights, splat_word(x));
#else
    // In assembly, since a compiler that was allowed AVX-VNNI might use it in the AVX2 table too.
    __asm__ volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(splat_word(x)));
    return sum;
#endif
  }

  static FORERUN_INLINE Ints add_multiple(Ints whole, Ints sum, Ints factor) {
    return whole + (ByteQuads::kShort ? multiply_shorts(sum, factor) : sum * factor);
  }
};

struct AvxVnni : Avx2 {
  template <Format kFormat, int kRun>
  using ByteDot = ByteQuads<kFormat, kRun>;
};

}  // namespace

#if defined(FORERUN_EMULATING)
const MatmulKernel& emulated_avx_vnni_matmul(const Layout& layout, bool exact) {
  return choose_matmul<AvxVnni>(layout, exact);
}
#else
const MatmulKernel& avx2_matmul(const Layout& layout, bool exact) {
  return choose_matmul<Avx2>(layout, exact);
}

const MatmulKernel& avx_vnni_matmul(const Layout& layout, bool exact) {
  return choose_matmul<AvxVnni>(layout, exact);
}
#endif

}  // namespace forerun
