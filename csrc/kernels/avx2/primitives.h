// The primitives of AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

#define FORERUN_VECTOR_BYTES 32
#include "kernels/generic/vectors.h"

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

}  // namespace
}  // namespace forerun
