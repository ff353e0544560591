// Packs floats, as floats or quantized.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "core/check.h"
#include "weights/pack.h"
#include "weights/places.h"

namespace forerun {
namespace {

using Group = float[kSuperblock][kPanel];

// Calls work with a format of 16 or 32 bits as a compile-time constant.
template <class Work>
void with_floats(Format format, const Work& work) {
  with_format(format, [&](auto known) {
    if constexpr (is_plain_float(known.value)) work(known);
  });
}

// Reads `count` inputs of one panel, with zeros beyond the matrix.
template <Format kSource>
void read_group(const Layout& layout, const uint8_t* source, int panel, int start, int count,
                Group& group) {
  constexpr size_t kSize = kCodingOf<kSource>.bits / 8;
  const int lanes = std::min(kPanel, layout.outputs - panel * kPanel);
  const int inputs = std::min(count, layout.inputs - start);
  if (lanes < kPanel || inputs < count) std::memset(group, 0, count * sizeof(group[0]));
  for (int lane = 0; lane < lanes; ++lane) {
    const size_t output = panel * kPanel + lane;
    const uint8_t* row = source + (output * layout.inputs + start) * kSize;
    for (int i = 0; i < inputs; ++i) group[i][lane] = read_float<kSource>(row + i * kSize);
  }
}

// Each input's root mean square weight, relative to the matrix's and kept within bounds.
template <Format kSource>
std::vector<float> input_factors(ThreadPool& pool, const Layout& layout, const uint8_t* source) {
  constexpr size_t kSize = kCodingOf<kSource>.bits / 8;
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

void write_group(const Kernels& kernels, const Group& group, const Matrix& matrix, int panel,
                 int start, int count) {
  const Format format = matrix.layout.format;
  const int bits = coding_of(format).bits;
  uint8_t lines[32 * kCacheLine];  // a step of f32, or a superblock of 4 bits
  if (is_integer(format)) {
    kernels.quantize(group[0], count, format, matrix.header(panel, start / matrix.layout.group),
                     lines);
  }
  with_floats(format, [&](auto known) {
    for (int i = 0; i < kStep; ++i) {
      for (int lane = 0; lane < kPanel; ++lane) {
        write_float<known.value>(lines + byte_of<known.value>(lane, i), group[i][lane]);
      }
    }
  });
  for (int line = 0; line < count / kStep * bits; ++line) {
    uint8_t* to = matrix.line(panel, start / kStep * bits + line);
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
  const int lines = layout.inputs / kStep * coding_of(layout.format).bits;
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

}  // namespace

void pack_floats(Device& device, const Matrix& matrix, const void* source, Format source_format,
                 const Matrix* guide) {
  const Layout& layout = matrix.layout;
  check(is_plain_float(source_format), "the source must hold floats");
  const bool is_plain = layout.group == kStep && !layout.wide_scales && !layout.has_offsets;
  const bool can_make =
      layout.format == Format::int4_k || is_plain_float(layout.format) ||
      ((layout.format == Format::int8 || layout.format == Format::int4) && is_plain);
  check(can_make && !layout.has_factors && !matrix.permutation,
        "floats cannot be packed in this layout");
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
      with_floats(source_format, [&](auto format) {
        factors = input_factors<format.value>(device.pool(), layout, weights);
      });
    }
    std::memcpy(matrix.data + layout.balance_start, factors.data(), factors.size() * sizeof(float));
  }
  device.pool().run(layout.panels, [&](int panel, int) {
    if (transpose_words(matrix, weights, source_format, panel)) return;
    for (int start = 0; start < layout.padded_inputs; start += layout.group) {
      const int count = std::min(layout.group, layout.padded_inputs - start);
      Group group;
      with_floats(source_format, [&](auto format) {
        read_group<format.value>(layout, weights, panel, start, count, group);
      });
      for (int i = 0; i < count && layout.balanced; ++i) {
        const float inverse = 1 / factors[start + i];
        for (float& weight : group[i]) weight *= inverse;
      }
      write_group(device.kernels, group, matrix, panel, start, count);
    }
  });
}

}  // namespace forerun
