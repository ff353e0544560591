// Packs weights that a checkpoint has already quantized. No value changes.
#include <algorithm>
#include <atomic>

#include "core/check.h"
#include "weights/ggml_blocks.h"
#include "weights/pack.h"
#include "weights/places.h"

namespace forerun {
namespace {

// Outputs that only pad the matrix keep these zeros.
void clear_panel(const Matrix& matrix, int panel) {
  for (int stream = 0; stream < matrix.layout.streams; ++stream) {
    std::memset(matrix.line(panel, stream), 0, matrix.layout.panel_bytes);
  }
  std::memset(matrix.header(panel, 0), 0, matrix.layout.panel_header_bytes);
}

// Writes one output's four bytes in each line of a step.
template <int kLines>
void write_words(const Matrix& matrix, int output, int step, const uint32_t (&words)[kLines]) {
  constexpr int kRound = streams_of(kLines);
  const size_t line_stride = matrix.layout.line_stride, round_stride = matrix.layout.round_stride;
  uint8_t* first = matrix.data + output / kPanel * matrix.layout.panel_bytes +
                   round_stride * (kLines / kRound) * step + output % kPanel * 4;
  for (int line = 0; line < kLines; ++line) {
    store(first + line % kRound * line_stride + line / kRound * round_stride, words[line]);
  }
}

template <int kBits>
void write_codes(const Matrix& matrix, int output, int step, const uint8_t* codes) {
  uint32_t words[kBits] = {};
#pragma GCC unroll 24
  for (int i = 0; i < kQuads * kMostFields; ++i) {
    const BitField field = field_of(kBits, i / kMostFields, i % kMostFields);
    const auto quad = load<uint32_t>(codes + i / kMostFields * 4);
    words[field.line] |= (quad & mask_of(field)) >> field.place << field.shift;
  }
  write_words(matrix, output, step, words);
}

// Four bytes, each the smallest fraction of 256 that starts with one input's digits of the quads.
uint32_t trit_word(const uint8_t* quads) {
  uint32_t word = 0;
  for (int byte = 0; byte < 4; ++byte) {
    uint32_t number = 0;
    for (int digit = 0; digit < kTritsInByte; ++digit)
      number = number * 3 + quads[digit * 4 + byte];
    word |= (number * 256 + 242) / 243 << 8 * byte;
  }
  return word;
}

void write_trits(const Matrix& matrix, int output, int first_step, int steps, const uint8_t* codes,
                 uint8_t* spare_lines) {
  constexpr int kOwn = kTritsInByte * 4;
  uint8_t spare[kSpareTritLines * kOwn] = {};
  for (int step = 0; step < steps; ++step, codes += kStep) {
    write_words(matrix, output, first_step + step, {trit_word(codes)});
    std::copy(codes + kOwn, codes + kStep, spare + step * (kStep - kOwn));
  }
  for (int line = 0; line < kSpareTritLines; ++line) {
    store(spare_lines + line * kCacheLine, trit_word(spare + line * kOwn));
  }
}

template <Format kFormat>
void write_grid_steps(const Matrix& matrix, int output, int first_step, int steps,
                      const BlockFields& fields, uint8_t* nibble_lines) {
  constexpr const Coding& kCoding = kCodingOf<kFormat>;
  constexpr const Grid& kGrid = kCoding.grid;
  uint32_t nibbles[kGrid.nibbles] = {};
  for (int index = 0; index < steps; ++index) {
    const BlockFields::GridStep& step = fields.steps[index];
    uint32_t words[kCoding.bits] = {};
    uint32_t number = 0;
    for (int i = 0; i < kGrid.indices; ++i) {
      words[i / 4] |= (step.indices[i] & 0xffu) << i % 4 * 8;
      number |= step.indices[i] >> 8 << i * kGrid.high_bits;
    }
    if constexpr (kGrid.shift_signs > 0) {
      number |= step.signs << kGrid.signs_start;
    } else {
      // The product spreads a quad's four bits over the four bytes.
      for (int quad = 0; quad < kQuads; ++quad) {
        words[kCoding.bits - 1] |= ((step.signs >> 4 * quad & 0xf) * 0x00204081 & kEachByte)
                                   << quad;
      }
    }
    for (int run = 0; run < kStep / kCoding.run; ++run) {
      number |= step.factors[run] << (kGrid.factors_start + run * kGrid.factor_bits);
    }
    write_words(matrix, output, first_step + index, words);
    for (int i = 0; i < kGrid.nibbles; ++i) nibbles[i] |= (number >> 4 * i & 0xf) << 4 * index;
  }
  for (int i = 0; i < kGrid.nibbles; ++i) store(nibble_lines + i * kCacheLine, nibbles[i]);
}

bool is_finite_half(uint16_t bits) { return (bits & 0x7c00) != 0x7c00; }

// Returns whether the scales are finite.
template <Format kFormat>
bool write_header(const Matrix& matrix, int output, int input, int inputs,
                  const BlockFields& fields) {
  constexpr const Coding& kCoding = kCodingOf<kFormat>;
  const int lane = output % kPanel;
  uint8_t* header = matrix.header(output / kPanel, input / (kCoding.group ? kCoding.group : kStep));
  if constexpr (kCoding.scaling == Scaling::power || kCoding.scaling == Scaling::minifloat) {
    for (int run = 0; run < inputs / kCoding.run; ++run) {
      header[run * kPanel + lane] = static_cast<uint8_t>(fields.scales[run]);
    }
    return fields.scales[0] != 0xff;
  }
  store(header + lane * 2, fields.scales[0]);
  if (kCoding.offsets) store(header + (kPanel + lane) * 2, fields.offset);
  for (int run = 0; kCoding.scaling == Scaling::multipliers && run < inputs / kCoding.run; ++run) {
    header[multipliers_start(kCoding, run) + lane] = fields.multipliers[run];
    if (!kCoding.offsets) continue;
    header[multipliers_start(kCoding, run, true) + lane] |= fields.offset_multipliers[run]
                                                            << (kCoding.bits > 2 ? 0 : 4);
  }
  return is_finite_half(fields.scales[0]) && (!kCoding.offsets || is_finite_half(fields.offset));
}

template <Format kFormat>
bool pack_panel_blocks(const Matrix& matrix, const BlockType& type, const uint8_t* blocks,
                       int panel) {
  constexpr const Coding& kCoding = kCodingOf<kFormat>;
  const Layout& layout = matrix.layout;
  const int row_blocks = ceil_div(layout.inputs, type.inputs);
  const int end = std::min(layout.outputs, (panel + 1) * kPanel);
  bool is_sound = true;
  BlockFields fields;
  for (int block = 0; block < row_blocks; ++block) {
    const int input = block * type.inputs;
    const int steps = std::min(type.inputs, layout.padded_inputs - input) / kStep;
    for (int output = panel * kPanel; output < end; ++output) {
      type.read(blocks + (size_t{1} * output * row_blocks + block) * type.bytes, fields);
      is_sound &= write_header<kFormat>(matrix, output, input, steps * kStep, fields);
      uint8_t* after_scales = matrix.header(panel, block) + kPanel * 2 + output % kPanel * 4;
      if constexpr (kCoding.scaling == Scaling::grid) {
        write_grid_steps<kFormat>(matrix, output, input / kStep, steps, fields, after_scales);
      } else if constexpr (kFormat == Format::tq1_0) {
        write_trits(matrix, output, input / kStep, steps, fields.codes, after_scales);
      } else {
        for (int i = 0; i < steps; ++i) {
          write_codes<kCoding.bits>(matrix, output, input / kStep + i, fields.codes + i * kStep);
        }
      }
    }
  }
  return is_sound;
}

void write_grid(const Matrix& matrix, std::span<const int8_t> values) {
  const Grid& grid = coding_of(matrix.layout.format).grid;
  check(std::ssize(values) == grid.entries * grid.values, "the grid differs from the format's");
  for (int entry = 0; entry < grid.entries; ++entry) {
    uint16_t levels = 0;
    for (int i = 0; i < grid.values; ++i) {
      const auto level =
          std::ranges::find(grid.levels, values[entry * grid.values + i]) - grid.levels;
      check(level < (grid.values == 4 ? 8 : 3), "the grid has a value that the format lacks");
      levels |= level << grid_shift(i);
    }
    store(matrix.data + matrix.layout.grid_start + entry * 2, levels);
  }
}

void write_row_scales(const Matrix& matrix, int output, const float* scales, const float* offsets) {
  const Layout& layout = matrix.layout;
  const int lane = output % kPanel;
  const int groups = ceil_div(layout.inputs, layout.group);
  for (int group = 0; group < groups; ++group) {
    uint8_t* header = matrix.header(output / kPanel, group);
    const size_t cell = size_t{1} * output * groups + group;
    if (layout.wide_scales) {
      write_float<Format::f32>(header + lane * 4, scales[cell]);
    } else {
      write_float<Format::f16>(header + lane * 2, scales[cell]);
    }
    if (layout.has_offsets) store(header + layout.scale_bytes + lane * 4, offsets[cell]);
  }
}

void write_step_codes(const Matrix& matrix, int output, int input, const uint8_t* row) {
  uint8_t codes[kStep] = {};
  std::copy(row + input, row + std::min(matrix.layout.inputs, input + kStep), codes);
  if (matrix.layout.format == Format::int4)
    return write_codes<4>(matrix, output, input / kStep, codes);
  if (matrix.layout.format == Format::int8)
    return write_codes<8>(matrix, output, input / kStep, codes);
  for (int i = 0; i < kStep; i += 4) {
    uint8_t* pair = place_of<Format::fp8>(matrix, output, input + i);
    std::memcpy(pair, codes + i, 2);
    std::memcpy(pair + kPanel * 2, codes + i + 2, 2);
  }
}

}  // namespace

void pack_codes(Device& device, const Matrix& matrix, const uint8_t* codes, const float* scales,
                const float* offsets) {
  const Layout& layout = matrix.layout;
  check(coding_of(layout.format).scaling == Scaling::chosen && !layout.balanced &&
            !layout.has_factors,
        "codes need plain int8, int4 or fp8");
  const auto turn = device.acquire();
  device.pool().run(layout.panels, [&](int panel, int) {
    clear_panel(matrix, panel);
    const int end = std::min(layout.outputs, (panel + 1) * kPanel);
    for (int output = panel * kPanel; output < end; ++output) {
      write_row_scales(matrix, output, scales, offsets);
      for (int input = 0; input < layout.inputs; input += kStep) {
        write_step_codes(matrix, output, input, codes + size_t{1} * output * layout.inputs);
      }
    }
  });
}

void pack_blocks(Device& device, const Matrix& matrix, const uint8_t* blocks, const float* factors,
                 std::span<const int8_t> grid) {
  const Layout& layout = matrix.layout;
  const BlockType type = block_type_of(layout.format);
  const bool is_plain = coding_of(layout.format).scaling != Scaling::chosen ||
                        (layout.group == kStep && !layout.wide_scales && !layout.has_offsets);
  check(type.read && is_plain && !layout.balanced, "the layout is not that of a block type");
  const auto turn = device.acquire();
  write_grid(matrix, grid);
  if (layout.has_factors) {
    std::memcpy(matrix.data + layout.factors_start, factors, layout.outputs * sizeof(float));
  }
  std::atomic<bool> is_sound = true;
  device.pool().run(layout.panels, [&](int panel, int) {
    clear_panel(matrix, panel);
    with_format(layout.format, [&](auto format) {
      if constexpr (is_integer(format.value)) {
        if (!pack_panel_blocks<format.value>(matrix, type, blocks, panel)) is_sound = false;
      }
    });
  });
  check(is_sound, "a scale is not finite");
}

}  // namespace forerun
