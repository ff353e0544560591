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

#define FORERUN_STAND_IN static __attribute__((noinline, unused))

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

FORERUN_STAND_IN __m512i _mm512_dpwssd_epi32(__m512i sum, __m512i a, __m512i b) {
  for (int i = 0; i < 32; ++i) sum[i / 2] += int16_t(__m512bh(a)[i]) * int16_t(__m512bh(b)[i]);
  return sum;
}

FORERUN_STAND_IN __m512i _mm512_cvtepi8_epi16(__m256i bytes) {
  using Bytes = int8_t __attribute__((vector_size(32)));
  return __m512i(__builtin_convertvector(Bytes(bytes), __m512bh));
}

FORERUN_STAND_IN __m512i _mm512_broadcast_i32x4(__m128i part) {
  const __m128i parts[] = {part, part, part, part};
  return forerun::load<__m512i>(parts);
}

// Each 16 bytes are shuffled among themselves.
FORERUN_STAND_IN __m512i _mm512_shuffle_epi8(__m512i table, __m512i indices) {
  using Bytes = uint8_t __attribute__((vector_size(64)));
  auto bytes = Bytes(indices);
  for (int i = 0; i < 64; ++i)
    bytes[i] = bytes[i] & 0x80 ? 0 : Bytes(table)[i / 16 * 16 + bytes[i] % 16];
  return __m512i(bytes);
}

FORERUN_STAND_IN __m512i _mm512_permutex2var_epi16(__m512i low, __m512i indices, __m512i high) {
  auto shorts = __m512bh(indices);
  for (int i = 0; i < 32; ++i) shorts[i] = __m512bh(shorts[i] & 32 ? high : low)[shorts[i] % 32];
  return __m512i(shorts);
}

FORERUN_STAND_IN uint32_t _mm512_test_epi16_mask(__m512i a, __m512i b) {
  uint32_t mask = 0;
  for (int i = 0; i < 32; ++i) mask |= uint32_t{__m512bh(a & b)[i] != 0} << i;
  return mask;
}

FORERUN_STAND_IN uint32_t _mm512_testn_epi16_mask(__m512i a, __m512i b) {
  return ~_mm512_test_epi16_mask(a, b);
}

FORERUN_STAND_IN __m512i _mm512_mask_blend_epi16(uint32_t mask, __m512i clear, __m512i set) {
  __m512bh shorts{};
  for (int i = 0; i < 32; ++i) shorts[i] = __m512bh(mask >> i & 1 ? set : clear)[i];
  return __m512i(shorts);
}

FORERUN_STAND_IN __m512i _mm512_mask_permutexvar_epi16(__m512i others, uint32_t mask,
                                                       __m512i indices, __m512i table) {
  return _mm512_mask_blend_epi16(mask, others, _mm512_permutex2var_epi16(table, indices, table));
}
