// The primitives of Arm NEON.
#pragma once

#include <arm_neon.h>

#define FORERUN_VECTOR_BYTES 16
#include "kernels/generic/vectors.h"

namespace forerun {
namespace {

FORERUN_INLINE Floats multiply_add(Floats a, Floats b, Floats addend) {
  return vfmaq_f32(addend, a, b);
}

// NEON's own maximum and minimum treat NaN in another way than the generic kernels expect.
FORERUN_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
FORERUN_INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }

FORERUN_INLINE Floats load_halves(const void* from) {
  return vcvt_f32_f16(load<float16x4_t>(from));
}

FORERUN_INLINE void store_halves(void* to, Floats values) { store(to, vcvt_f16_f32(values)); }

FORERUN_INLINE Ints load_bytes(const int8_t* from) {
  const int8x8_t bytes = vreinterpret_s8_s32(vdup_n_s32(load<int32_t>(from)));
  return vmovl_s16(vget_low_s16(vmovl_s8(bytes)));
}

FORERUN_INLINE void store_bytes(int8_t* to, Ints values) {
  const int16x4_t shorts = vmovn_s32(values);
  store(to, vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0));
}

FORERUN_INLINE void store_past_caches(float* to, Floats values) { store(to, values); }

FORERUN_INLINE bool any_above(Floats values, Floats threshold) {
  return vmaxvq_u32(vcgtq_f32(values, threshold)) != 0;
}

FORERUN_INLINE Words translate_bytes(Words indices, const uint8_t* table) {
  return Words(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(indices)));
}

template <int kEntries>
FORERUN_INLINE void look_up(const uint16_t* table, Words& first, Words& second) {
  look_up_by_lane(table, first);
  look_up_by_lane(table, second);
}

}  // namespace
}  // namespace forerun
