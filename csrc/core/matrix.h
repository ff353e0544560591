// The one packed layout of a weight matrix, the same on every instruction set.
//
// Outputs are interleaved in panels of 16, so that a vector holds one lane for each output and
// no horizontal sum is needed. A panel is a run of 64-byte lines, each with 4 bytes an output:
//
//   f32       [16 outputs]                     1 input a line
//   f16       [2 inputs][16 outputs]           2
//   bf16      [16 outputs][2 inputs]           2
//   fp8       [2 pairs][16 outputs][2 inputs]  4
//   integers  [16 outputs][4 bytes]            32 in as many lines as a code has bits. Byte i has
//                                              bits of inputs i, i + 4, ...: see `field_of`
//
// The lines of all panels, in order, are dealt out in turn to a few streams that lie far apart. A
// kernel so reads several places at once, which memory serves to one core up to half again as fast.
// A processor that can follow one stream far ahead gets only one: see `prefers_one_stream`.
//
// Formats with scales go on with a header for each [panel][group of inputs]. Each of its fields is
// [16 outputs], in the order of `Scaling`: scales, offsets, each run's multipliers, and each run's
// multipliers of the offset. A grid's numbers are cut into nibbles, and each such nibble has a line
// of [16 outputs][8 steps]. The last group may be short.
//
// Then follow, where the matrix has them:
// - an f32 for each output, which multiplies its weights;
// - its grid, with 16 bits an entry: see `grid_shift`;
// - if it is `balanced`, one f32 for each input, by which that input's weights were divided before
//   rounding and by which its activations are multiplied. Inputs with large activations tend to
//   have small weights, which would otherwise drown beside the others of their group.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "core/formats.h"
#include "core/numbers.h"

namespace forerun {

constexpr int kPanel = 16;               // outputs a panel
constexpr int kOutputUnit = 2 * kPanel;  // outputs are padded, since a kernel may take two panels
constexpr int kStreams = 4;              // in the formats of 4 bits, and of 8 or more

// On Zen 4, prefetching less far is slower once several rows keep the core busy, and more gains
// nothing.
constexpr size_t kPrefetchBytes = 1536;

// Each stream gets an equal share of a step's lines.
static constexpr int streams_of(int bits) { return bits == 6 ? 3 : bits < 8 ? bits : kStreams; }

// Where, in a grid's entry, the level of a value lies. `entry | entry << 12` then has the levels of
// values i and i + 4 in the low nibble of its byte i.
static constexpr int grid_shift(int value) {
  return value % 2 * 8 + value / 2 % 2 * 4 + value / 4 * 2;
}

// Zen 5 has five times the first-level miss buffers of its forerunners. There, one stream that is
// prefetched 4 KB ahead into the first level is a fifth faster than four into the second.
bool prefers_one_stream();

// Whether streams are best prefetched into the first level, as on Zen 5. So they are on Zen 3, if
// little more is asked for than its miss buffers hold: a short pass then takes 5 to 10% less time.
bool prefers_first_level();

struct Layout {
  // A format that fixes its groups and headers ignores `group`, `wide_scales` and `has_offsets`.
  Layout(Format format, int outputs, int inputs, int group = kStep, bool wide_scales = false,
         bool has_offsets = false, bool balanced = false, bool has_factors = false,
         bool one_stream = prefers_one_stream());

  Format format;
  int outputs;
  int inputs;
  int group;  // inputs that share a header: 16, or a multiple of 32
  bool wide_scales;
  bool has_offsets;
  bool balanced;
  bool has_factors;

  int padded_inputs;
  int panels;
  int streams;
  size_t panel_bytes;   // a panel's lines in one stream
  size_t stream_bytes;  // from one stream to the next
  // Kernels read in rounds of `streams_of(bits)` lines, however many streams there are.
  size_t line_stride;  // within a round
  size_t round_stride;
  bool to_first_level;    // for a lone tile's prefetches
  size_t prefetch_bytes;  // how far a lone tile prefetches ahead of its reads in each stream
  size_t headers_start;
  int scale_bytes;  // a group's scales
  int header_bytes;
  size_t panel_header_bytes;
  size_t factors_start;
  size_t grid_start;
  size_t balance_start;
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
  bool is_read_only = false;

  // For packing. Kernels do not call these, since the linker would share them between sets.
  uint8_t* line(int panel, unsigned index) const {
    uint8_t* stream = data + index % layout.streams * layout.stream_bytes;
    return stream + panel * layout.panel_bytes + index / layout.streams * kCacheLine;
  }
  uint8_t* header(int panel, size_t group) const {
    const size_t in_headers = panel * layout.panel_header_bytes + group * layout.header_bytes;
    return data + layout.headers_start + in_headers;
  }
};

// Where a header of `Scaling::multipliers` has those of a run, or of the run's offset.
static constexpr int multipliers_start(const Coding& coding, int run, bool of_offset = false) {
  const int before = of_offset && coding.bits > 2 ? kSuperblock / coding.run : 0;
  return kPanel * ((coding.offsets ? 4 : 2) + before + run);
}

}  // namespace forerun
