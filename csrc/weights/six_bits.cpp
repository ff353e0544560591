#include "weights/six_bits.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <utility>

namespace forerun {
namespace {

constexpr float kLeastHalf = 0x1p-24f;  // every float16 is a multiple of it

// An output's four bytes in one of a run's lines.
uint8_t* quad_of(const Matrix& matrix, int output, int run, int line) {
  return matrix.line(output / kPanel, run * kRunLines + line) + output % kPanel * 4;
}

uint8_t* scale_of(const Matrix& matrix, int output, int run) {
  return matrix.header(output / kPanel, run / kGroupRuns) + output % kPanel * sizeof(float);
}

uint8_t* multiplier_of(const Matrix& matrix, int output, int run) {
  uint8_t* multipliers =
      matrix.header(output / kPanel, run / kGroupRuns) + matrix.layout.scale_bytes;
  return multipliers + run % kGroupRuns * kPanel + output % kPanel;
}

// The scales' greatest common divisor, signed so that the largest multiplier is negative: only
// then does 128 fit a byte. NaN for scales that no float16 could have made.
float common_scale(std::span<const float> scales) {
  int64_t divisor = 0;
  float extreme = 0;
  for (float scale : scales) {
    if (!(std::abs(scale) <= kLargestHalf * 128)) return NAN;
    extreme = std::abs(scale) > std::abs(extreme) ? scale : extreme;
    auto rest = static_cast<int64_t>(std::abs(scale) / kLeastHalf);
    while (divisor != 0) rest = std::exchange(divisor, rest % divisor);
    divisor = rest;
  }
  return divisor == 0 ? 1.f : std::copysign(divisor * kLeastHalf, -extreme);
}

}  // namespace

bool pack_six_bit_row(const Matrix& matrix, int output, const uint8_t* codes, const float* scales) {
  const int inputs = matrix.layout.inputs;
  const int runs = ceil_div(inputs, kRun);
  codes += size_t{1} * output * inputs;
  scales += size_t{1} * output * runs;
  float scale = 0;
  for (int run = 0; run < runs; ++run) {
    if (run % kGroupRuns == 0) {
      scale = common_scale({scales + run, scales + std::min(runs, run + kGroupRuns)});
      store(scale_of(matrix, output, run), scale);
    }
    const float multiplier = scales[run] / scale;
    if (!(multiplier >= -128 && multiplier <= 127)) return false;
    const auto whole = static_cast<int8_t>(multiplier);
    if (whole * scale != scales[run]) return false;
    store(multiplier_of(matrix, output, run), whole);

    uint32_t quads[kRun / 4] = {};
    std::memcpy(quads, codes + run * kRun, std::min(kRun, inputs - run * kRun));
    for (int line = 0; line < kRunLines; ++line) {
      const uint32_t third = quads[kRunLines] >> (2 * line) & 0x03030303u;
      store(quad_of(matrix, output, run, line), (quads[line] & 0x3f3f3f3fu) | third << 6);
    }
  }
  return true;
}

void unpack_six_bit_row(const Matrix& matrix, int output, float* out) {
  const int inputs = matrix.layout.inputs;
  for (int run = 0; run * kRun < inputs; ++run) {
    const float scale = load<float>(scale_of(matrix, output, run)) *
                        load<int8_t>(multiplier_of(matrix, output, run));
    uint32_t quads[kRun / 4] = {};
    for (int line = 0; line < kRunLines; ++line) {
      const auto word = load<uint32_t>(quad_of(matrix, output, run, line));
      quads[line] = word & 0x3f3f3f3fu;
      quads[kRunLines] |= (word >> 6 & 0x03030303u) << (2 * line);
    }
    const auto* codes = reinterpret_cast<const uint8_t*>(quads);
    for (int i = run * kRun; i < std::min(inputs, (run + 1) * kRun); ++i) {
      out[matrix.permutation ? matrix.permutation[i] : i] = scale * (codes[i % kRun] - 32);
    }
  }
}

}  // namespace forerun
