// Fills in the kernel table for one instruction set.
#pragma once

#include "kernels/generic/attention.h"
#include "kernels/generic/quantize.h"
#include "kernels/generic/recurrence.h"
#include "kernels/generic/rowwise.h"
#include "kernels/generic/sampling.h"
#include "kernels/generic/sketch.h"

namespace forerun {
namespace {

// The matrix kernel is compiled apart, since its many instances take long.
template <int kSums>
constexpr Kernels make_kernels(const char* name, ChooseMatmul* matmul) {
  return {
      .name = name,
      .matmul = matmul,
      .quantize = quantize,
      .attention = {Attention<float, kSums>::kernel(), Attention<uint16_t, kSums>::kernel(),
                    Attention<int8_t, kSums>::kernel()},
      .normalize = normalize,
      .activate = activate,
      .clamped_swiglu = clamped_swiglu,
      .add_scaled = add_scaled,
      .convolve = convolve,
      .copy_past_caches = copy_past_caches,
      .recall = recall,
      .advance = advance,
      .maximum = maximum,
      .exponentiate = exponentiate,
      .next_above = next_above,
      .mass_before = mass_before,
      .next_contender = next_contender,
      .estimate = estimate,
      .stream = stream,
  };
}

}  // namespace
}  // namespace forerun
