// AVX-512 with VNNI, with and without BF16. Tests also compile this file against plain C++
// stand-ins for its intrinsics, so that it is checked on processors that lack them.
#if defined(FORERUN_EMULATING)
#include "kernels/avx512/emulation.h"
#else
#include <immintrin.h>
#endif

#define FORERUN_VECTOR_BYTES 64
#include "kernels/generic/table.h"

namespace forerun {
namespace {

FORERUN_INLINE Floats multiply_add(Floats a, Floats b, Floats addend) {
  return _mm512_fmadd_ps(a, b, addend);
}

FORERUN_INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
FORERUN_INLINE Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }

FORERUN_INLINE Floats load_halves(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }

FORERUN_INLINE void store_halves(void* to, Floats values) {
  store(to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

FORERUN_INLINE Ints load_bytes(const int8_t* from) {
  return Ints(_mm512_cvtepi8_epi32(load<__m128i>(from)));
}

FORERUN_INLINE void store_bytes(int8_t* to, Ints values) {
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  store(to, __builtin_convertvector(values, Bytes));
}

FORERUN_INLINE void store_past_caches(float* to, Floats values) { _mm512_stream_ps(to, values); }

FORERUN_INLINE bool any_above(Floats values, Floats threshold) {
  return _mm512_cmp_ps_mask(values, threshold, _CMP_GT_OQ) != 0;
}

FORERUN_INLINE Words translate_bytes(Words indices, const uint8_t* table) {
  return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), __m512i(indices)));
}

// One permutation looks 32 indices up in 64 entries. That beats a gather even for 2,048 entries.
template <int kEntries>
FORERUN_INLINE __m512i permute_entries(const uint16_t* table, __m512i indices) {
  if constexpr (kEntries == 64) {
    return _mm512_permutex2var_epi16(load<__m512i>(table), indices, load<__m512i>(table + 32));
  } else {
    constexpr int kHalf = kEntries / 2;
    return _mm512_mask_blend_epi16(
        _mm512_test_epi16_mask(indices, __m512i(kHalf * 0x10001 - Ints{})),
        permute_entries<kHalf>(table, indices), permute_entries<kHalf>(table + kHalf, indices));
  }
}

template <int kEntries>
FORERUN_INLINE void look_up(const uint16_t* table, Words& first, Words& second) {
  const auto both = Words(permute_entries<kEntries>(table, __m512i(first | second << 16)));
  first = both & 0xffffu;
  second = both >> 16;
}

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

// Cascade Lake and Ice Lake.
struct Avx512WithoutBf16 : Avx512 {
  using Bf16Dot = FloatDot<Format::bf16, kFloatRows>;
  using Fp8Dot = FloatDot<Format::fp8, kScaledRows>;
};

}  // namespace

#if defined(FORERUN_EMULATING)
extern constinit const Kernels emulated_avx512_kernels = make_kernels<Avx512>("emulated-avx512");
#else
extern constinit const Kernels avx512_kernels = make_kernels<Avx512>("avx512");
extern constinit const Kernels avx512_vnni_kernels = make_kernels<Avx512WithoutBf16>("avx512-vnni");
#endif

}  // namespace forerun
