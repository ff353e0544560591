// The matrix kernel for AVX-512 with VNNI: with AMX, with BF16, or with neither.
#include "kernels/avx512/primitives.h"
// The generic kernels are written against those.
#include "kernels/avx512/amx.h"
#include "kernels/generic/matmul.h"

namespace forerun {
namespace {

template <Format kFormat, int kRows>
struct BfloatPairs : FloatDot<kFormat, kRows> {
  using Input = Bfloat;
  static constexpr int kParts = FloatDot<kFormat, kRows>::kInputs / 2;
  static constexpr int kResidentRows = 6;

  template <int kPart>
  static FORERUN_INLINE Ints unpack(const StepLines<kFormat>& lines, int) {
    if constexpr (kFormat == Format::bf16) return Ints(lines.words(kPart, 0));
    // Adding 112 moves the exponent's bias, which is right for all but the eight subnormal
    // magnitudes.
    using Shorts = uint16_t __attribute__((vector_size(kVectorBytes)));
    constexpr Shorts kSubnormals = {0, 0x3700, 0x3780, 0x37c0, 0x3800, 0x3820, 0x3840, 0x3860};
    const auto bytes =
        Shorts(_mm512_cvtepi8_epi16(load<__m256i>(lines[kPart / 2] + kPart % 2 * 32)));
    const auto is_subnormal = _mm512_testn_epi16_mask(__m512i(bytes), __m512i(0x78 | Shorts{}));
    const __m512i magnitudes = _mm512_mask_permutexvar_epi16(
        __m512i((bytes << 4 & 0x7f0) + 0x3800), is_subnormal, __m512i(bytes), __m512i(kSubnormals));
    return Ints(Shorts(magnitudes) | (bytes & 0x8000));
  }

  static FORERUN_INLINE Floats add(Floats sum, Ints weights, const Bfloat* x) {
    return _mm512_dpbf16_ps(sum, __m512bh(weights), __m512bh(splat_word(x)));
  }
};

// Six rows keep both their 12 integer sums and their 12 totals in the 32 registers. On Zen 4 a
// tile that spills its totals takes a tenth longer for each row, which is more than a second tile.
constexpr int kScaledRows = 6;

template <Format kFormat, int kRun>
struct ByteQuads : VnniDot<kFormat, kScaledRows, kRun> {
  static constexpr int kResidentRows = kScaledRows;

  static FORERUN_INLINE Ints add(Ints sum, Ints weights, const int8_t* x) {
    return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(weights), __m512i(splat_word(x))));
  }

  static FORERUN_INLINE Ints add_multiple(Ints whole, Ints sum, Ints factor) {
    if constexpr (!ByteQuads::kShort) return whole + sum * factor;
    return Ints(_mm512_dpwssd_epi32(__m512i(whole), __m512i(sum), __m512i(factor)));
  }
};

struct Avx512 {
  static constexpr int kPanelsAtOnce = 2;  // each broadcast activation serves two products
  static constexpr int kFloatRows = 12;    // 24 sums in 32 registers
  using Bf16Dot = BfloatPairs<Format::bf16, kFloatRows>;
  using Fp8Dot = BfloatPairs<Format::fp8, kScaledRows>;
  template <Format kFormat, int kRun>
  using ByteDot = ByteQuads<kFormat, kRun>;
};

// AMX sums bf16 in an order of its own, so it takes every count of rows.
struct AmxBfloats : BfloatPairs<Format::bf16, kAmxRows> {
  static constexpr int kInputs = kStep;
  static constexpr int kRun = kStep;
  static constexpr int kParts = kStep / 2;
  template <int kPanels, int>
  using TileFor = Tile<AmxBfloats, kPanels, kAmxRows, AmxUnit<AmxBfloats>>;
};

// Integer sums are exact, so a few rows go to VNNI, which need not pass through memory.
template <Format kFormat>
struct AmxBytes : ByteQuads<kFormat, kStep> {
  using Vnni = ByteQuads<kFormat, kStep>;
  static constexpr int kRows = kAmxRows;
  template <int kPanels, int kCount>
  using TileFor = std::conditional_t<kCount <= Vnni::kRows, Tile<Vnni, kPanels, kCount>,
                                     Tile<AmxBytes, kPanels, kRows, AmxUnit<AmxBytes>>>;

  // AMX's sums start from zero, so the shift is subtracted from the codes.
  template <int kPart>
  static FORERUN_INLINE Ints unpack(const StepLines<kFormat>& lines, int vector) {
    using Bytes = uint8_t __attribute__((vector_size(kVectorBytes)));
    return Ints(Bytes(unpack_quad<kFormat, kPart>(lines, vector)) - uint8_t{Vnni::kShift});
  }
};

// Sapphire Rapids and later. With runs of 16, storing the sums would cost more than AMX saves.
struct Amx : Avx512 {
  using Bf16Dot = AmxBfloats;
  template <Format kFormat, int kRun>
  using ByteDot = std::conditional_t<kRun == kStep, AmxBytes<kFormat>, ByteQuads<kFormat, kRun>>;
};

// Cascade Lake and Ice Lake.
struct Avx512WithoutBf16 : Avx512 {
  using Bf16Dot = FloatDot<Format::bf16, kFloatRows>;
  using Fp8Dot = FloatDot<Format::fp8, kScaledRows>;
};

}  // namespace

#if defined(FORERUN_EMULATING)
const MatmulKernel& emulated_avx512_matmul(const Layout& layout, bool exact) {
  return choose_matmul<Avx512>(layout, exact);
}

const MatmulKernel& emulated_amx_matmul(const Layout& layout, bool exact) {
  return choose_matmul<Amx>(layout, exact);
}
#else
const MatmulKernel& amx_matmul(const Layout& layout, bool exact) {
  return choose_matmul<Amx>(layout, exact);
}

const MatmulKernel& avx512_matmul(const Layout& layout, bool exact) {
  return choose_matmul<Avx512>(layout, exact);
}

const MatmulKernel& avx512_vnni_matmul(const Layout& layout, bool exact) {
  return choose_matmul<Avx512WithoutBf16>(layout, exact);
}
#endif

}  // namespace forerun
