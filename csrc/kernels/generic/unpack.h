// The small step that is each format's own: from its lines and headers to codes and scales.
// Every function gives one vector of a panel's outputs.
#pragma once

#include "kernels/generic/vectors.h"
#include "kernels/matmul_kernel.h"

namespace forerun {
namespace {

// The lines of one step of a panel.
template <Format kFormat>
struct StepLines {
  static constexpr int kRound = streams_of(kCodingOf<kFormat>.bits);

  FORERUN_INLINE size_t offset(int line) const {
    return line % kRound * line_stride + line / kRound * round_stride;
  }
  FORERUN_INLINE const uint8_t* operator[](int line) const { return first + offset(line); }
  FORERUN_INLINE Words words(int line, int vector) const {
    return load<Words>((*this)[line] + vector * kVectorBytes);
  }

  const uint8_t* first;
  size_t line_stride;
  size_t round_stride;
};

// `is_soon` suits a layout with `to_first_level`, for what the same tile will read. Such weights
// pass the outer caches by, which then keep the KV and the interpreter: a step is 3 to 5% faster
// for it.
FORERUN_INLINE void prefetch_weights(const uint8_t* address, bool is_soon) {
  if (is_soon) return __builtin_prefetch(address, 0, 0);
  prefetch(address);
}

struct CodeTable {
  alignas(16) uint8_t codes[16];
};

template <Format kFormat>
constexpr CodeTable kCodeTable = [] {
  CodeTable table{};
  for (int i = 0; i < 16; ++i) {
    table.codes[i] = static_cast<uint8_t>(kCodingOf<kFormat>.table[i] + kCodingOf<kFormat>.zero);
  }
  return table;
}();

template <Format kFormat, int kQuad, int kField = 0>
FORERUN_INLINE Words gather_fields(const StepLines<kFormat>& lines, int vector) {
  constexpr BitField kOwn = field_of(kCodingOf<kFormat>.bits, kQuad, kField);
  static_assert(kOwn.shift >= kOwn.place);
  constexpr uint32_t kMask = mask_of(kOwn);
  const Words bits = lines.words(kOwn.line, vector) >> (kOwn.shift - kOwn.place) & kMask;
  if constexpr (field_of(kCodingOf<kFormat>.bits, kQuad, kField + 1).bits > 0) {
    return bits | gather_fields<kFormat, kQuad, kField + 1>(lines, vector);
  }
  return bits;
}

// The codes of four inputs, one in each byte.
template <Format kFormat, int kQuad>
FORERUN_INLINE Words unpack_quad(const StepLines<kFormat>& lines, int vector) {
  const Words bits = gather_fields<kFormat, kQuad>(lines, vector);
  if constexpr (kCodingOf<kFormat>.has_table)
    return translate_bytes(bits, kCodeTable<kFormat>.codes);
  return bits;
}

FORERUN_INLINE Ints header_bytes(const uint8_t* field, int vector) {
  return load_bytes(reinterpret_cast<const int8_t*>(field) + vector * kLanes);
}

FORERUN_INLINE Floats header_halves(const uint8_t* field, int vector) {
  return load_halves(field + vector * kLanes * 2);
}

// fp8 is unpacked to this part of its value, which is what its bits mean in f16.
constexpr float kFp8Unit = 0x1p-8f;

// A group's scale. Bit tricks must not make subnormal floats, which some processors are slow on.
template <Format kFormat>
FORERUN_INLINE Floats unpack_scale(const uint8_t* header, bool wide, int vector) {
  constexpr Scaling kScaling = kCodingOf<kFormat>.scaling;
  if constexpr (kScaling == Scaling::power) {
    const Ints exponent = header_bytes(header, vector) & 0xff;
    const Ints normal = (exponent - 1) * (1 << 23);
    const Ints subnormal = (exponent + 1) << 21;  // the larger for 0 and 1 only
    return Floats(normal > subnormal ? normal : subnormal);
  } else if constexpr (kScaling == Scaling::minifloat) {
    const auto normal = Floats((header_bytes(header, vector) << 20) + (119 << 23));
    return min(normal, multiply_add(normal, splat(2), splat(-0x1p-7f)));
  } else {
    const Floats scale = kScaling == Scaling::chosen && wide
                             ? load<Floats>(header + vector * kVectorBytes)
                             : header_halves(header, vector);
    return kFormat == Format::fp8 ? scale * (1 / kFp8Unit) : scale;
  }
}

// What a run of a superblock multiplies the scale by.
template <Format kFormat>
FORERUN_INLINE Ints unpack_multiplier(const uint8_t* header, int run, int vector) {
  const Ints bytes = header_bytes(header + multipliers_start(kCodingOf<kFormat>, run), vector);
  return kCodingOf<kFormat>.bits > 2 ? bytes : bytes & 0xf;
}

// The offset of a group, or of one of its runs.
template <Format kFormat>
FORERUN_INLINE Floats unpack_offset(const uint8_t* header, int scale_bytes, int run, int vector) {
  constexpr const Coding& kCoding = kCodingOf<kFormat>;
  if constexpr (kCoding.scaling == Scaling::chosen) {
    return load<Floats>(header + scale_bytes + vector * kVectorBytes);
  }
  const Floats offset = header_halves(header + kPanel * 2, vector);
  if constexpr (kCoding.scaling != Scaling::multipliers) return offset;
  const Ints bytes = header_bytes(header + multipliers_start(kCoding, run, true), vector);
  return -offset * to_floats(kCoding.bits > 2 ? bytes : bytes >> 4 & 0xf);
}

}  // namespace
}  // namespace forerun
