// Reads one output's weights back, which is how an embedding is looked up.
#include "weights/chunks.h"
#include "weights/pack.h"
#include "weights/places.h"

namespace forerun {
namespace {

// Calls write(input, weight) for the inputs that the chunk has of one lane of its first panel.
template <class Write>
void read_chunk(const Chunk& chunk, int lane, int inputs, const Write& write) {
  const Matrix wide{chunk.layout, chunk.data, nullptr};
  const int end = std::min(chunk.inputs, inputs - chunk.first_input);
  for (int start = 0; start < end; start += 4) {
    const uint8_t* header = wide.header(0, start / wide.layout.group) + lane * sizeof(float);
    const uint8_t* quad = wide.line(0, start / 4) + lane * 4;
    for (int i = 0; i < std::min(4, end - start); ++i) {
      float weight = load<float>(header) * (quad[i] - 128);
      if (wide.layout.has_offsets) weight += load<float>(header + wide.layout.scale_bytes);
      write(chunk.first_input + start + i, weight);
    }
  }
}

float fp8_scale(const Matrix& matrix, int output, int input) {
  const uint8_t* header = matrix.header(output / kPanel, input / matrix.layout.group);
  return matrix.layout.wide_scales ? read_float<Format::f32>(header + output % kPanel * 4)
                                   : read_float<Format::f16>(header + output % kPanel * 2);
}

}  // namespace

void unpack_row(const Kernels& kernels, const Matrix& matrix, int output, float* out) {
  const Layout& layout = matrix.layout;
  auto write = [&](int input, float weight) {
    if (layout.has_factors) weight *= load<float>(matrix.data + layout.factors_start + output * 4);
    if (layout.balanced) weight *= load<float>(matrix.data + layout.balance_start + input * 4);
    out[matrix.permutation ? matrix.permutation[input] : input] = weight;
  };
  if (is_integer(layout.format)) {
    return for_each_chunk(
        kernels.matmul(layout, true), matrix, output / kPanel, 1,
        [&](const Chunk* chunk) { read_chunk(*chunk, output % kPanel, layout.inputs, write); });
  }
  with_format(layout.format, [&](auto format) {
    if constexpr (!is_integer(format.value)) {
      for (int input = 0; input < layout.inputs; ++input) {
        const float weight =
            read_float<format.value>(place_of<format.value>(matrix, output, input));
        write(input,
              format.value == Format::fp8 ? weight * fp8_scale(matrix, output, input) : weight);
      }
    }
  });
}

}  // namespace forerun
