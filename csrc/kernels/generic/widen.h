// Unpacks a panel of any integer format to a chunk of int8, with exactly the same weights.
#pragma once

#include "kernels/generic/unpack.h"

namespace forerun {
namespace {

// A step of one vector of outputs, before it is stored.
struct WideStep {
  Words quads[kQuads];
  Floats multipliers[2];  // of the group's scale, by run
};

template <Format kFormat, int... kQuad>
FORERUN_INLINE void unpack_fields(const StepLines<kFormat>& lines, int vector, WideStep& wide,
                                  std::integer_sequence<int, kQuad...>) {
  ((wide.quads[kQuad] = unpack_quad<kFormat, kQuad>(lines, vector)), ...);
}

// A byte is a fraction in base 3. Tripling it, modulo 256, moves the next digit to the front.
FORERUN_INLINE Words trits_of(Words bytes, int digit) {
  static constexpr uint32_t kPowers[kTritsInByte] = {1, 3, 9, 27, 81};
  constexpr uint32_t kEven = 0x00ff00ff;
  const Words even = (bytes & kEven) * kPowers[digit] & kEven;
  const Words odd = (bytes >> 8 & kEven) * kPowers[digit] & kEven;
  return (even * 3 >> 8 & 0x00030003u) | (odd * 3 & 0x03000300u);
}

FORERUN_INLINE void unpack_trits(Words line, const uint8_t* spare, int step, WideStep& wide) {
  FORERUN_UNROLL
  for (int quad = 0; quad < kTritsInByte; ++quad) wide.quads[quad] = trits_of(line, quad);
  FORERUN_UNROLL
  for (int quad = kTritsInByte; quad < kQuads; ++quad) {
    const unsigned place = step * (kQuads - kTritsInByte) + quad - kTritsInByte;
    wide.quads[quad] =
        trits_of(load<Words>(spare + place / kTritsInByte * kCacheLine), place % kTritsInByte);
  }
}

template <Format kFormat>
FORERUN_INLINE void unpack_grid(const StepLines<kFormat>& lines, const uint8_t* nibbles, int step,
                                const uint16_t* table, int vector, WideStep& wide) {
  constexpr const Grid& kGrid = kCodingOf<kFormat>.grid;
  Words number{};
  FORERUN_UNROLL
  for (int i = 0; i < kGrid.nibbles; ++i) {
    number |= (load<Words>(nibbles + i * kCacheLine) >> 4 * step & 0xfu) << 4 * i;
  }
  Words entries[kGrid.indices];
  FORERUN_UNROLL
  for (int i = 0; i < kGrid.indices; ++i) {
    const Words high = number >> i * kGrid.high_bits << 8 & (kGrid.entries - 256u);
    entries[i] = (lines.words(i / 4, vector) >> i % 4 * 8 & 0xffu) | high;
    if (i % 2) look_up<kGrid.entries>(table, entries[i - 1], entries[i]);
  }
  FORERUN_UNROLL
  for (int quad = 0; quad < kQuads; ++quad) {
    const Words entry = entries[quad * 4 / kGrid.values];
    const Words spread = entry | entry << 12;
    const Words levels =
        kGrid.values == 4 ? spread & 7 * kEachByte : spread >> quad % 2 * 2 & 3 * kEachByte;
    Words signs;
    if constexpr (kGrid.shift_signs > 0) {
      signs =
          Words(Ints(number << (31 - kGrid.signs_start - quad * kGrid.shift_signs / kQuads)) >> 31);
    } else {
      const Words all = lines.words(kGrid.indices / 4, vector);
      signs = quad < 3 ? all << (3 - quad) : all >> (quad - 3);
    }
    wide.quads[quad] = translate_bytes(levels | (signs & 8 * kEachByte), kCodeTable<kFormat>.codes);
  }
  FORERUN_UNROLL
  for (int run = 0; run < kStep / kCodingOf<kFormat>.run; ++run) {
    const Words factor =
        number >> (kGrid.factors_start + run * kGrid.factor_bits) & ((1u << kGrid.factor_bits) - 1);
    wide.multipliers[run] =
        multiply_add(to_floats(Ints(factor)), splat(2 * kGrid.unit), splat(kGrid.unit));
  }
}

// `step` counts from the start of the header's group.
template <Format kFormat>
FORERUN_INLINE WideStep unpack_step(const StepLines<kFormat>& lines, const uint8_t* header,
                                    int step, const uint16_t* grid, int vector) {
  constexpr const Coding& kCoding = kCodingOf<kFormat>;
  const uint8_t* after_scales = header + kPanel * 2 + vector * kVectorBytes;
  WideStep wide;
  wide.multipliers[0] = wide.multipliers[1] = splat(1);
  if constexpr (kCoding.scaling == Scaling::grid) {
    unpack_grid(lines, after_scales, step, grid, vector, wide);
  } else if constexpr (kFormat == Format::tq1_0) {
    unpack_trits(lines.words(0, vector), after_scales, step, wide);
  } else {
    unpack_fields(lines, vector, wide, std::make_integer_sequence<int, kQuads>());
  }
  if constexpr (kCoding.scaling == Scaling::multipliers) {
    constexpr int kRuns = kStep / kCoding.run;
    for (int run = 0; run < kRuns; ++run) {
      wide.multipliers[run] =
          to_floats(unpack_multiplier<kFormat>(header, step * kRuns + run, vector));
    }
  }
  return wide;
}

template <Format kFormat>
void widen_format(const Matrix& matrix, int panel, const Chunk& chunk, int to) {
  constexpr const Coding& kCoding = kCodingOf<kFormat>;
  const Layout layout = matrix.layout;
  const Layout wide_layout = chunk.layout;
  const size_t advance = kCoding.bits / StepLines<kFormat>::kRound * layout.round_stride;
  const int group = kCoding.group ? kCoding.group : layout.group;
  const int run_inputs = kCoding.group ? kCoding.run : wide_layout.group;
  const uint8_t* headers = matrix.data + layout.headers_start + panel * layout.panel_header_bytes;
  const auto* grid = reinterpret_cast<const uint16_t*>(matrix.data + layout.grid_start);
  StepLines<kFormat> lines{
      matrix.data + panel * layout.panel_bytes + chunk.first_input / kStep * advance,
      layout.line_stride, layout.round_stride};
  uint8_t* codes = chunk.data + to * wide_layout.panel_bytes;
  uint8_t* scales = chunk.data + wide_layout.headers_start + to * wide_layout.panel_header_bytes;

  const unsigned end = chunk.first_input + chunk.inputs;
  for (unsigned input = chunk.first_input; input < end; input += kStep) {
    const uint8_t* header = headers + size_t{input / group} * layout.header_bytes;
    const int step = input % group / kStep;
    prefetch(header + step * kCacheLine + kPrefetchBytes);
    for (int line = 0; line < kCoding.bits; ++line) prefetch(lines[line] + layout.prefetch_bytes);
    FORERUN_NO_UNROLL
    for (int vector = 0; vector < kPanelVectors; ++vector) {
      const WideStep wide = unpack_step(lines, header, step, grid, vector);
      FORERUN_UNROLL
      for (int quad = 0; quad < kQuads; ++quad) {
        store(codes + quad * kCacheLine + vector * kVectorBytes,
              wide.quads[quad] + (128u - kCoding.zero) * kEachByte);
      }
      for (int run = 0; run < kStep / run_inputs; ++run) {
        const uint8_t* own = group < kStep ? header + run * layout.header_bytes : header;
        uint8_t* field = scales + run * wide_layout.header_bytes + vector * kVectorBytes;
        store(field,
              unpack_scale<kFormat>(own, layout.wide_scales, vector) * wide.multipliers[run]);
        if (!layout.has_offsets) continue;
        const int in_group = step * (kStep / run_inputs) + run;
        store(field + kCacheLine,
              unpack_offset<kFormat>(own, layout.scale_bytes, in_group, vector));
      }
    }
    lines.first += advance;
    codes += kQuads * kCacheLine;
    scales += kStep / run_inputs * wide_layout.header_bytes;
  }
}

void widen(const Matrix& matrix, int panel, const Chunk& chunk, int to) {
  with_format(matrix.layout.format, [&](auto format) {
    if constexpr (is_integer(format.value)) widen_format<format.value>(matrix, panel, chunk, to);
  });
}

}  // namespace
}  // namespace forerun
