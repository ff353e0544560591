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

struct BfloatPairs {
  using Input = Bfloat;
  using Sum = Floats;
  static constexpr Format kFormat = Format::bf16;
  static constexpr int kParts = 1;
  static constexpr int kRows = 12;

  static FORERUN_INLINE Ints unpack(const uint8_t* line, int, int) { return load<Ints>(line); }

  static FORERUN_INLINE Floats add(Floats sum, Ints weights, const Bfloat* x) {
    return _mm512_dpbf16_ps(sum, __m512bh(weights), __m512bh(splat_word(x)));
  }
};

// Six rows keep both their 12 integer sums and their 12 totals in the 32 registers. On Zen 4 a
// tile that spills its totals takes a tenth longer for each row, which is more than a second tile.
template <Format kFormat>
struct ByteQuads : IntegerDot<kFormat, 6> {
  static constexpr int kResidentRows = 6;

  static FORERUN_INLINE Ints add(Ints sum, Ints weights, const int8_t* x) {
    return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(weights), __m512i(splat_word(x))));
  }
};

struct Avx512 {
  static constexpr int kPanelsAtOnce = 2;  // each broadcast activation serves two products
  static constexpr int kFloatRows = 12;    // 24 sums in 32 registers
  using Bf16Dot = BfloatPairs;
  using Int8Dot = ByteQuads<Format::int8>;
  using Int6Dot = ByteQuads<Format::int6>;
  using Int4Dot = ByteQuads<Format::int4>;
};

// Cascade Lake and Ice Lake.
struct Avx512WithoutBf16 : Avx512 {
  using Bf16Dot = FloatDot<Format::bf16, kFloatRows>;
};

}  // namespace

#if defined(FORERUN_EMULATING)
extern constinit const Kernels emulated_avx512_kernels = make_kernels<Avx512>("emulated-avx512");
#else
extern constinit const Kernels avx512_kernels = make_kernels<Avx512>("avx512");
extern constinit const Kernels avx512_vnni_kernels = make_kernels<Avx512WithoutBf16>("avx512-vnni");
#endif

}  // namespace forerun
