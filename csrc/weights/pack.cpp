#include "weights/pack.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <numeric>
#include <vector>

#include "core/check.h"
#include "weights/six_bits.h"

namespace forerun {
namespace {

using Block = float[kBlock][kPanel];

// Where, in consecutive lines, an output's weight for an input lies. Nibbles share a byte.
template <Format kFormat>
constexpr int byte_of(int lane, int input) {
  switch (kFormat) {
    case Format::f32:
      return input * kCacheLine + lane * 4;
    case Format::f16:
      return (input * kPanel + lane) * 2;
    case Format::bf16:
      return input / 2 * kCacheLine + lane * 4 + input % 2 * 2;
    case Format::int8:
      return input / 4 * kCacheLine + lane * 4 + input % 4;
    case Format::int4:
      return input / 8 * kCacheLine + lane * 4 + input % 4;
    case Format::int6:
      __builtin_unreachable();  // see six_bits.h
  }
}

template <Format kFormat>
uint8_t* place_of(const Matrix& matrix, int output, int input) {
  const int byte = byte_of<kFormat>(output % kPanel, input % line_inputs(kFormat));
  return matrix.line(output / kPanel, input / line_inputs(kFormat)) + byte;
}

constexpr int nibble_shift(int input) { return input / 4 % 2 * 4; }

template <Format kFormat>
float read_float(const uint8_t* from) {
  if (kFormat == Format::f32) return load<float>(from);
  const auto bits = load<uint16_t>(from);
  return kFormat == Format::f16 ? from_half(bits) : from_bfloat(bits);
}

template <Format kFormat>
void write_float(uint8_t* to, float value) {
  if (kFormat == Format::f32) return store(to, value);
  if (kFormat == Format::bf16) return store(to, to_bfloat(value));
  store(to, to_half(std::clamp(value, -kLargestHalf, kLargestHalf)));
}

// Calls work with the format as a compile-time constant.
template <class Work>
void with_format(Format format, const Work& work) {
  switch (format) {
    case Format::f32:
      return work(std::integral_constant<Format, Format::f32>());
    case Format::f16:
      return work(std::integral_constant<Format, Format::f16>());
    case Format::bf16:
      return work(std::integral_constant<Format, Format::bf16>());
    case Format::int8:
      return work(std::integral_constant<Format, Format::int8>());
    case Format::int4:
      return work(std::integral_constant<Format, Format::int4>());
    case Format::int6:
      break;  // see six_bits.h
  }
}

// Reads 32 inputs of one panel, with zeros beyond the matrix.
template <Format kSource>
void read_block(const Layout& layout, const uint8_t* source, int panel, int start, Block& block) {
  constexpr size_t kSize = bits_of(kSource) / 8;
  const int lanes = std::min(kPanel, layout.outputs - panel * kPanel);
  const int inputs = std::min(kBlock, layout.inputs - start);
  if (lanes < kPanel || inputs < kBlock) std::memset(block, 0, sizeof(Block));
  for (int lane = 0; lane < lanes; ++lane) {
    const size_t output = panel * kPanel + lane;
    const uint8_t* row = source + (output * layout.inputs + start) * kSize;
    for (int i = 0; i < inputs; ++i) block[i][lane] = read_float<kSource>(row + i * kSize);
  }
}

// Each input's root mean square weight, relative to the matrix's and kept within bounds.
template <Format kSource>
std::vector<float> input_factors(ThreadPool& pool, const Layout& layout, const uint8_t* source) {
  constexpr size_t kSize = bits_of(kSource) / 8;
  constexpr int kTaskInputs = 1024;
  constexpr int kMostSampledOutputs = 1024;
  constexpr float kLargestFactor = 16;
  const int stride = ceil_div(layout.outputs, kMostSampledOutputs);
  std::vector<float> factors(layout.padded_inputs);
  pool.run(ceil_div(layout.inputs, kTaskInputs), [&](int task, int) {
    const int end = std::min(layout.inputs, (task + 1) * kTaskInputs);
    for (size_t output = 0; output < static_cast<size_t>(layout.outputs); output += stride) {
      for (int input = task * kTaskInputs; input < end; ++input) {
        const float weight = read_float<kSource>(source + (output * layout.inputs + input) * kSize);
        factors[input] += weight * weight;
      }
    }
  });
  const double typical = std::accumulate(factors.begin(), factors.end(), 0.0) / layout.inputs;
  for (float& factor : factors) {
    const auto relative = static_cast<float>(std::sqrt(factor / typical));
    factor = std::isfinite(relative) ? std::clamp(relative, 1 / kLargestFactor, kLargestFactor) : 1;
  }
  return factors;
}

template <Format kFormat>
void write_block(const Kernels& kernels, const Block& block, const Matrix& matrix, int panel,
                 int start) {
  constexpr int kLines = kBlock / line_inputs(kFormat);
  uint8_t lines[kLines * kCacheLine];
  if constexpr (is_integer(kFormat)) {
    kernels.quantize(block[0], kFormat, matrix.header(panel, start / kBlock), lines);
  } else {
    for (int i = 0; i < kBlock; ++i) {
      for (int lane = 0; lane < kPanel; ++lane) {
        write_float<kFormat>(lines + byte_of<kFormat>(lane, i), block[i][lane]);
      }
    }
  }
  for (int line = 0; line < kLines; ++line) {
    uint8_t* to = matrix.line(panel, start / kBlock * kLines + line);
    std::memcpy(to, lines + line * kCacheLine, kCacheLine);
  }
}

// bf16 and f32 keep a line's four bytes of an output together, so in its own format a whole
// panel is only a transposition of words.
bool transpose_words(const Matrix& matrix, const uint8_t* source, Format source_format, int panel) {
  const Layout& layout = matrix.layout;
  const bool whole =
      layout.inputs == layout.padded_inputs && (panel + 1) * kPanel <= layout.outputs;
  if (!whole || layout.balanced || source_format != layout.format || source_format == Format::f16) {
    return false;
  }
  const int lines = layout.inputs / line_inputs(layout.format);
  const size_t row_bytes = size_t{4} * lines;
  const uint8_t* rows = source + row_bytes * kPanel * panel;
  for (int line = 0; line < lines; ++line) {
    uint8_t* to = matrix.line(panel, line);
    for (int lane = 0; lane < kPanel; ++lane) {
      store(to + lane * 4, load<uint32_t>(rows + lane * row_bytes + line * 4));
    }
  }
  return true;
}

template <Format kFormat>
void pack_row_codes(const Matrix& matrix, int output, const uint8_t* codes, const float* scales,
                    const float* offsets) {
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
  const uint8_t* row = codes + size_t{1} * output * layout.inputs;
  for (int first = 0; first < layout.inputs; first += line_inputs(kFormat)) {
    uint8_t* word = place_of<kFormat>(matrix, output, first);
    for (int i = 0; i < std::min(line_inputs(kFormat), layout.inputs - first); ++i) {
      const uint8_t code = row[first + i];
      word[i % 4] |= kFormat == Format::int4 ? (code & 0xf) << nibble_shift(i) : code;
    }
  }
}

template <Format kFormat>
float read_weight(const Matrix& matrix, int output, int input) {
  const Layout& layout = matrix.layout;
  const uint8_t* at = place_of<kFormat>(matrix, output, input);
  if constexpr (is_integer(kFormat)) {
    const uint8_t* header = matrix.header(output / kPanel, input / layout.group);
    const int lane = output % kPanel;
    const int centred =
        kFormat == Format::int4 ? (*at >> nibble_shift(input) & 0xf) - 8 : *at - 128;
    const float scale = layout.wide_scales ? read_float<Format::f32>(header + lane * 4)
                                           : read_float<Format::f16>(header + lane * 2);
    const uint8_t* offsets = header + layout.scale_bytes;
    return scale * centred + (layout.has_offsets ? load<float>(offsets + lane * 4) : 0.f);
  } else {
    return read_float<kFormat>(at);
  }
}

}  // namespace

void pack_floats(Device& device, const Matrix& matrix, const void* source, Format source_format,
                 const Matrix* guide) {
  const Layout& layout = matrix.layout;
  check(!is_integer(source_format), "the source must hold floats");
  check(layout.group == kBlock && !layout.wide_scales && !layout.has_offsets && !matrix.permutation,
        "floats are packed in plain groups of 32");
  const auto turn = device.acquire();
  const auto* weights = static_cast<const uint8_t*>(source);
  std::vector<float> factors;
  if (layout.balanced) {
    if (guide && guide->layout.balanced) {
      check(guide->layout.padded_inputs == layout.padded_inputs, "a guide must have equal inputs");
      factors.resize(layout.padded_inputs);
      std::memcpy(factors.data(), guide->data + guide->layout.balance_start,
                  factors.size() * sizeof(float));
    } else {
      with_format(source_format, [&](auto format) {
        factors = input_factors<format()>(device.pool(), layout, weights);
      });
    }
    std::memcpy(matrix.data + layout.balance_start, factors.data(), factors.size() * sizeof(float));
  }
  device.pool().run(layout.panels, [&](int panel, int) {
    if (transpose_words(matrix, weights, source_format, panel)) return;
    for (int start = 0; start < layout.padded_inputs; start += kBlock) {
      Block block;
      with_format(source_format,
                  [&](auto format) { read_block<format()>(layout, weights, panel, start, block); });
      for (int i = 0; i < kBlock && layout.balanced; ++i) {
        const float inverse = 1 / factors[start + i];
        for (float& weight : block[i]) weight *= inverse;
      }
      with_format(layout.format, [&](auto format) {
        write_block<format()>(device.kernels, block, matrix, panel, start);
      });
    }
  });
}

void pack_codes(Device& device, const Matrix& matrix, const uint8_t* codes, const float* scales,
                const float* offsets) {
  const Layout& layout = matrix.layout;
  check(is_integer(layout.format) && !layout.balanced, "codes need a plain integer format");
  const auto pack_row =
      layout.format == Format::int4 ? pack_row_codes<Format::int4> : pack_row_codes<Format::int8>;
  const auto turn = device.acquire();
  std::atomic<bool> fits = true;
  device.pool().run(layout.panels, [&](int panel, int) {
    for (int stream = 0; stream < kStreams; ++stream) {
      std::memset(matrix.line(panel, stream), 0, layout.panel_bytes);
    }
    std::memset(matrix.header(panel, 0), 0, layout.panel_header_bytes);
    const int end = std::min(layout.outputs, (panel + 1) * kPanel);
    for (int output = panel * kPanel; output < end; ++output) {
      if (layout.format != Format::int6) {
        pack_row(matrix, output, codes, scales, offsets);
      } else if (!pack_six_bit_row(matrix, output, codes, scales)) {
        fits = false;
      }
    }
  });
  check(fits, "in int6, a group's scales must be int8 multiples of one float16");
}

void unpack_row(const Matrix& matrix, int output, float* out) {
  const Layout& layout = matrix.layout;
  if (layout.format == Format::int6) return unpack_six_bit_row(matrix, output, out);
  with_format(layout.format, [&](auto format) {
    for (int i = 0; i < layout.inputs; ++i) {
      float weight = read_weight<format()>(matrix, output, i);
      if (layout.balanced) weight *= load<float>(matrix.data + layout.balance_start + i * 4);
      out[matrix.permutation ? matrix.permutation[i] : i] = weight;
    }
  });
}

}  // namespace forerun
