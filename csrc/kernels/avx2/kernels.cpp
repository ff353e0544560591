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

// Integer addition is associative, and a compiler that regroups a long sum runs out of
// registers. This keeps each addition where it is written.
FORERUN_INLINE Ints pinned(Ints sum) {
  __asm__ volatile("" : "+x"(sum));
  return sum;
}

// vpmaddubsw adds two products in 16 bits, and 255 * 2 * 127 would saturate. So activations are
// scaled until neighbours sum to at most 128, which costs about a third of a bit.
template <Format kFormat>
struct Bytes : IntegerDot<kFormat, 5> {
  static constexpr bool kBoundsPairs = kFormat == Format::int8;

  static FORERUN_INLINE Ints add(Ints sum, Ints weights, const int8_t* x) {
    const __m256i pairs = _mm256_maddubs_epi16(__m256i(weights), __m256i(splat_word(x)));
    return pinned(sum + Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1))));
  }
};

// A block's sums stay in 16 bits: each lane takes 16 products of at most 15 * 127.
struct Nibbles : IntegerDot<Format::int4, 5> {
  static FORERUN_INLINE Ints add(Ints sum, Ints weights, const int8_t* x) {
    const __m256i pairs = _mm256_maddubs_epi16(__m256i(weights), __m256i(splat_word(x)));
    return pinned(Ints(_mm256_add_epi16(__m256i(sum), pairs)));
  }

  static FORERUN_INLINE Floats widen(Ints sum) {
    return to_floats(Ints(_mm256_madd_epi16(__m256i(sum), _mm256_set1_epi16(1))));
  }
};

struct Avx2 {
  static constexpr int kPanelsAtOnce = 1;
  static constexpr int kFloatRows = 6;  // 12 sums, 2 weights and an activation in 16 registers
  using Bf16Dot = FloatDot<Format::bf16, kFloatRows>;
  using Int8Dot = Bytes<Format::int8>;
  using Int6Dot = Bytes<Format::int6>;
  using Int4Dot = Nibbles;
};

// In assembly, since a compiler that was allowed AVX-VNNI might use it in the AVX2 table too.
FORERUN_INLINE Ints add_byte_quads(Ints sum, Ints codes, Ints x) {
  __asm__ volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(codes), "x"(x));
  return sum;
}

template <auto kAddByteQuads>
struct AvxVnni : Avx2 {
  template <Format kFormat>
  struct ByteQuads : IntegerDot<kFormat, kFloatRows> {
    static FORERUN_INLINE Ints add(Ints sum, Ints weights, const int8_t* x) {
      return kAddByteQuads(sum, weights, splat_word(x));
    }
  };
  using Int8Dot = ByteQuads<Format::int8>;
  using Int6Dot = ByteQuads<Format::int6>;
  using Int4Dot = ByteQuads<Format::int4>;
};

}  // namespace

extern constinit const Kernels avx2_kernels = make_kernels<Avx2>("avx2");
extern constinit const Kernels avx_vnni_kernels = make_kernels<AvxVnni<add_byte_quads>>("avx-vnni");
#if defined(FORERUN_EMULATED_SETS)
extern constinit const Kernels emulated_avx_vnni_kernels =
    make_kernels<AvxVnni<emulate_byte_quads<Ints>>>("emulated-avx-vnni");
#endif

}  // namespace forerun
