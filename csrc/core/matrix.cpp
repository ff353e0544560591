#include "core/matrix.h"

#include <algorithm>

#include "core/check.h"

namespace forerun {

Layout::Layout(Format format, int outputs, int inputs, int group, bool wide_scales,
               bool has_offsets, bool balanced)
    : format(format),
      outputs(outputs),
      inputs(inputs),
      group(group),
      wide_scales(wide_scales),
      has_offsets(has_offsets),
      balanced(balanced) {
  constexpr int kLargestSide = 1 << 24;
  check(outputs > 0 && outputs <= kLargestSide, "a matrix needs 1 to 2^24 outputs");
  check(inputs > 0 && inputs <= kLargestSide, "a matrix needs 1 to 2^24 inputs");
  check(group == kBlock / 2 || (group > 0 && group <= kLargestSide && group % kBlock == 0),
        "the group size must be 16 or a multiple of 32");
  check(is_integer(format) || (group == kBlock && !wide_scales && !has_offsets),
        "only integer formats have groups, scales and offsets");
  check(format != Format::int6 ||
            (group == kRun * kGroupRuns && wide_scales && !has_offsets && !balanced),
        "int6 has groups of 256 with wide scales, and no offsets or balance");

  padded_inputs = round_up(inputs, std::max(group, kBlock));
  panels = round_up(outputs, kOutputUnit) / kPanel;
  panel_bytes = size_t{kPanel} * padded_inputs * bits_of(format) / 8 / kStreams;
  // The gap keeps the streams of a power-of-two matrix out of each other's cache sets.
  stream_bytes = panel_bytes * panels + 5 * kCacheLine;
  headers_start = stream_bytes * kStreams;
  scale_bytes = is_integer(format) ? kPanel * (wide_scales ? 4 : 2) : 0;
  header_bytes = scale_bytes + (has_offsets ? kPanel * 4 : 0);
  if (format == Format::int6) header_bytes += kGroupRuns * kPanel;
  panel_header_bytes = size_t{1} * header_bytes * (padded_inputs / group);
  balance_start = headers_start + panel_header_bytes * panels;
  bytes = balance_start + (balanced ? padded_inputs * sizeof(float) : 0);
}

}  // namespace forerun
