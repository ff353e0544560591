// The AVX-512 intrinsics that the kernels use, in plain C++. Only test builds include this.
#pragma once

#include "core/numbers.h"
#include "kernels/generic/emulation.h"

using __m128i = int8_t __attribute__((vector_size(16)));
using __m256i = uint16_t __attribute__((vector_size(32)));
using __m512 = float __attribute__((vector_size(64)));
using __m512i = int32_t __attribute__((vector_size(64)));
using __m512bh = uint16_t __attribute__((vector_size(64)));

constexpr int _MM_FROUND_TO_NEAREST_INT = 0;
constexpr int _CMP_GT_OQ = 30;

#define FORERUN_STAND_IN static __attribute__((noinline))

FORERUN_STAND_IN __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 sum) {
  for (int lane = 0; lane < 16; ++lane) sum[lane] = __builtin_fmaf(a[lane], b[lane], sum[lane]);
  return sum;
}

FORERUN_STAND_IN __m512 _mm512_max_ps(__m512 a, __m512 b) { return a > b ? a : b; }
FORERUN_STAND_IN __m512 _mm512_min_ps(__m512 a, __m512 b) { return a < b ? a : b; }

FORERUN_STAND_IN void _mm512_stream_ps(float* to, __m512 values) { forerun::store(to, values); }

FORERUN_STAND_IN __m512 _mm512_cvtph_ps(__m256i halves) {
  __m512 floats{};
  for (int lane = 0; lane < 16; ++lane) floats[lane] = forerun::from_half(halves[lane]);
  return floats;
}

FORERUN_STAND_IN __m256i _mm512_cvtps_ph(__m512 floats, int) {
  __m256i halves{};
  for (int lane = 0; lane < 16; ++lane) halves[lane] = forerun::to_half(floats[lane]);
  return halves;
}

FORERUN_STAND_IN uint16_t _mm512_cmp_ps_mask(__m512 a, __m512 b, int) {
  uint16_t mask = 0;
  for (int lane = 0; lane < 16; ++lane) mask |= (a[lane] > b[lane]) << lane;
  return mask;
}

// Each lane adds its odd product, then its even one.
FORERUN_STAND_IN __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  for (int i = 31; i >= 0; --i)
    sum[i / 2] += forerun::from_bfloat(a[i]) * forerun::from_bfloat(b[i]);
  return sum;
}

FORERUN_STAND_IN __m512i _mm512_dpbusd_epi32(__m512i sum, __m512i a, __m512i b) {
  return forerun::emulate_byte_quads(sum, a, b);
}

FORERUN_STAND_IN __m512i _mm512_cvtepi8_epi32(__m128i bytes) {
  return __builtin_convertvector(bytes, __m512i);
}
