#include "core/matrix.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "core/check.h"

namespace forerun {
namespace {

int scale_size(Scaling scaling, bool wide) {
  if (scaling == Scaling::none) return 0;
  return scaling == Scaling::power || scaling == Scaling::minifloat ? 1 : wide ? 4 : 2;
}

int header_size(const Layout& layout, const Coding& coding) {
  if (coding.scaling == Scaling::multipliers) {
    return multipliers_start(coding, kSuperblock / coding.run, coding.offsets);
  }
  const int offset_size = !layout.has_offsets ? 0 : coding.scaling == Scaling::chosen ? 4 : 2;
  const int lines = layout.format == Format::tq1_0 ? kSpareTritLines : coding.grid.nibbles;
  return layout.scale_bytes + kPanel * offset_size + lines * kCacheLine;
}

// 0 for another maker's processor. Zen 3 and 4 are 0x19, and Zen 5 is 0x1a.
unsigned amd_family() {
#if defined(__x86_64__)
  static const unsigned family = [] {
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    __get_cpuid(1, &eax, &ebx, &ecx, &edx);
    return __builtin_cpu_is("amd") ? (eax >> 8 & 0xf) + (eax >> 20 & 0xff) : 0;
  }();
  return family;
#else
  return 0;
#endif
}

bool is_zen3() {
#if defined(__x86_64__)
  return amd_family() == 0x19 && !__builtin_cpu_supports("avx512f");
#else
  return false;
#endif
}

}  // namespace

bool prefers_one_stream() { return amd_family() >= 0x1a; }
bool prefers_first_level() { return prefers_one_stream() || is_zen3(); }

Layout::Layout(Format format, int outputs, int inputs, int chosen_group, bool wide, bool offsets,
               bool balanced, bool has_factors, bool one_stream)
    : format(format),
      outputs(outputs),
      inputs(inputs),
      balanced(balanced),
      has_factors(has_factors),
      to_first_level(prefers_first_level()) {
  constexpr int kLargestSide = 1 << 24;
  const Coding& coding = coding_of(format);
  const bool chooses = coding.scaling == Scaling::chosen;
  group = chooses ? chosen_group : coding.group ? coding.group : kStep;
  wide_scales = chooses && wide;
  has_offsets = chooses ? offsets : coding.offsets;
  check(outputs > 0 && outputs <= kLargestSide, "a matrix needs 1 to 2^24 outputs");
  check(inputs > 0 && inputs <= kLargestSide, "a matrix needs 1 to 2^24 inputs");
  check(group == kStep / 2 || (group > 0 && group <= kLargestSide && group % kStep == 0),
        "the group size must be 16 or a multiple of 32");
  check(format != Format::fp8 || (group >= kStep && !has_offsets && !balanced),
        "fp8 has groups of 32 or more, and no offsets or balance");

  padded_inputs = round_up(inputs, kStep);
  panels = round_up(outputs, kOutputUnit) / kPanel;
  streams = one_stream ? 1 : streams_of(coding.bits);
  panel_bytes = size_t{kPanel} * padded_inputs * coding.bits / 8 / streams;
  // The gap keeps the streams of a power-of-two matrix out of each other's cache sets.
  stream_bytes = panel_bytes * panels + 5 * kCacheLine;
  line_stride = one_stream ? kCacheLine : stream_bytes;
  round_stride = kCacheLine * streams_of(coding.bits) / streams;
  prefetch_bytes = one_stream ? 4096 : to_first_level ? 2048 / streams : kPrefetchBytes;
  headers_start = stream_bytes * streams;
  scale_bytes = kPanel * scale_size(coding.scaling, wide_scales);
  header_bytes = header_size(*this, coding);
  panel_header_bytes = size_t{1} * header_bytes * ceil_div(padded_inputs, group);
  factors_start =
      headers_start + (panel_header_bytes * panels + kCacheLine - 1) / kCacheLine * kCacheLine;
  grid_start = factors_start + (has_factors ? sizeof(float) * kPanel * panels : 0);
  // A gather reads four bytes at the last entry.
  balance_start = grid_start + (coding.grid.entries ? coding.grid.entries * 2 + kCacheLine : 0);
  bytes = balance_start + (balanced ? padded_inputs * sizeof(float) : 0);
}

}  // namespace forerun
