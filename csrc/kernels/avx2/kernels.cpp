// AVX2 with FMA and F16C, and the same with AVX-VNNI (Intel Core, from the 12th generation).
#include <immintrin.h>

#define FORERUN_VECTOR_BYTES 32
#include "kernels/generic/emulation.h"
#include "kernels/generic/table.h"

namespace forerun {
namespace {

FORERUN_INLINE Floats multiply_add(Floats a, Floats b, Floats addend) {
  return _mm256_fmadd_ps(a, b, addend);
}

FORERUN_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
FORERUN_INLINE Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }

FORERUN_INLINE Floats load_halves(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }

FORERUN_INLINE void store_halves(void* to, Floats values) {
  store(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

FORERUN_INLINE Ints load_bytes(const int8_t* from) {
  return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
}

FORERUN_INLINE void store_bytes(int8_t* to, Ints values) {
  const __m256i words = __m256i(values);
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
  store(to, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
}

FORERUN_INLINE void store_past_caches(float* to, Floats values) { _mm256_stream_ps(to, values); }

FORERUN_INLINE bool any_above(Floats values, Floats threshold) {
  return _mm256_movemask_ps(Floats(values > threshold)) != 0;
}

FORERUN_INLINE Words translate_bytes(Words indices, const uint8_t* table) {
  const __m256i entries = _mm256_broadcastsi128_si256(load<__m128i>(table));
  return Words(_mm256_shuffle_epi8(entries, __m256i(indices)));
}

template <int kEntries>
FORERUN_INLINE void look_up(const uint16_t* table, Words& first, Words& second) {
  const auto* base = reinterpret_cast<const int*>(table);
  first = Words(_mm256_i32gather_epi32(base, __m256i(first), 2)) & 0xffffu;
  second = Words(_mm256_i32gather_epi32(base, __m256i(second), 2)) & 0xffffu;
}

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

// vpmaddubsw adds two products in 16 bits. Where a run's sums fit, they stay in 16 bits.
template <Format kFormat, int kRun>
struct BytePairs : IntegerDot<kFormat, 5, kRun, kRun / 2> {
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
  static constexpr int kFloatRows = 6;  // 12 sums, 2 weights and an activation in 16 registers
  using Bf16Dot = FloatDot<Format::bf16, kFloatRows>;
  using Fp8Dot = FloatDot<Format::fp8, kFloatRows>;
  template <Format kFormat, int kRun>
  using ByteDot = BytePairs<kFormat, kRun>;
};

template <Format kFormat, int kRun>
struct ByteQuads : VnniDot<kFormat, Avx2::kFloatRows, kRun> {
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
extern constinit const Kernels emulated_avx_vnni_kernels =
    make_kernels<AvxVnni>("emulated-avx-vnni");
#else
extern constinit const Kernels avx2_kernels = make_kernels<Avx2>("avx2");
extern constinit const Kernels avx_vnni_kernels = make_kernels<AvxVnni>("avx-vnni");
#endif

}  // namespace forerun
