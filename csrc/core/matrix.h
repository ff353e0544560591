// The one packed layout of a weight matrix, the same on every instruction set.
//
// Outputs are interleaved in panels of 16, so that a vector holds one lane for each output and
// no horizontal sum is needed. A panel is a run of 64-byte lines, each with 4 bytes an output:
//
//   f32   [16 outputs]                  1 input a line
//   f16   [2 inputs][16 outputs]        2
//   bf16  [16 outputs][2 inputs]        2
//   int8  [16 outputs][4 inputs]        4
//   int4  [16 outputs][4 bytes]         8: byte i holds inputs i (low nibble) and i + 4
//   int6  [16 outputs][4 bytes]         16 in three lines: the low six bits of line n's byte i
//                                       hold input 4n + i, and the top two a third of input 12 + i
//
// The lines of all panels, in order, are dealt out in turn to four streams that lie far apart. A
// kernel so reads four places at once, which memory serves to one core about half again as fast.
//
// The integer formats go on with a header for each [panel][group of inputs]: 16 scales (f16, or f32
// when `wide_scales`), then 16 f32 offsets if `has_offsets`. Codes are unsigned:
//
//   weight = scale * (code - centre) + offset,   centre = 2^(bits - 1)
//
// In int6, which holds GGUF's Q6_K, a group is 256 inputs with f32 scales. These are followed by
// [16 runs of 16 inputs][16 outputs] int8 multipliers of the scale.
//
// A `balanced` matrix ends with one f32 for each input, by which that input's weights were divided
// before rounding and by which its activations are multiplied. Inputs with large activations tend
// to have small weights, which would otherwise drown beside the others of their group.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "core/numbers.h"

namespace forerun {

enum class Format { f32, f16, bf16, int8, int4, int6 };

constexpr int kPanel = 16;               // outputs a panel
constexpr int kOutputUnit = 2 * kPanel;  // outputs are padded, since a kernel may take two panels
constexpr int kBlock = 32;               // inputs that share one activation scale
constexpr int kStreams = 4;              // divides the lines of a panel in every format

static constexpr bool is_integer(Format format) { return format >= Format::int8; }

static constexpr int bits_of(Format format) {
  constexpr int kBits[] = {32, 16, 16, 8, 4, 6};
  return kBits[static_cast<int>(format)];
}

constexpr int kRun = 16;  // inputs that share three lines and a multiplier in int6
constexpr int kRunLines = 3;
constexpr int kGroupRuns = 16;

// In the formats other than int6.
static constexpr int line_inputs(Format format) { return 32 / bits_of(format); }

struct Layout {
  Layout(Format format, int outputs, int inputs, int group, bool wide_scales, bool has_offsets,
         bool balanced);

  Format format;
  int outputs;
  int inputs;
  int group;  // inputs that share a weight scale: 16, or a multiple of 32
  bool wide_scales;
  bool has_offsets;
  bool balanced;

  int padded_inputs;
  int panels;
  size_t panel_bytes;   // a panel's lines in one stream
  size_t stream_bytes;  // from one stream to the next
  size_t headers_start;
  int scale_bytes;   // a group's scales
  int header_bytes;  // a group's scales, and offsets or multipliers
  size_t panel_header_bytes;
  size_t balance_start;  // where the inputs' factors lie
  size_t bytes;
};

// A view of packed weights, in memory that Python allocates.
struct Matrix {
  Layout layout;
  uint8_t* data;
  const int32_t* permutation;  // packed input i reads activation permutation[i]; may be null
  // What those two point into, which so lasts as long as any program that uses the matrix.
  std::shared_ptr<const void> data_owner = nullptr;
  std::shared_ptr<const void> permutation_owner = nullptr;

  // For packing. Kernels do not call these, since the linker would share them between sets.
  uint8_t* line(int panel, unsigned index) const {
    uint8_t* stream = data + index % kStreams * layout.stream_bytes;
    return stream + panel * layout.panel_bytes + index / kStreams * kCacheLine;
  }
  uint8_t* header(int panel, size_t group) const {
    const size_t in_headers = panel * layout.panel_header_bytes + group * layout.header_bytes;
    return data + layout.headers_start + in_headers;
  }
};

}  // namespace forerun
