// The primitives of AVX-512. Tests also compile this set against plain C++ stand-ins for its
// intrinsics, so that it is checked on processors that lack them.
#pragma once

#if defined(FORERUN_EMULATING)
#include "kernels/avx512/emulation.h"
#else
#include <immintrin.h>
#endif

#define FORERUN_VECTOR_BYTES 64
#include "kernels/generic/vectors.h"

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

}  // namespace
}  // namespace forerun
