// Which instance of the matrix kernel multiplies a layout.
#pragma once

#include <utility>

#include "kernels/generic/tile.h"
#include "kernels/generic/widen.h"

namespace forerun {
namespace {

// A dot may leave some counts of rows to another that gives the same bits.
template <class Dot, int kPanels, int kRows>
constexpr auto tile_for() {
  if constexpr (requires { typename Dot::template TileFor<kPanels, kRows>; }) {
    return Dot::template TileFor<kPanels, kRows>::run;
  } else {
    return Tile<Dot, kPanels, kRows>::run;
  }
}

template <class Dot, int kPanels, int... kIndices>
constexpr MatmulKernel make_matmul(std::integer_sequence<int, kIndices...>) {
  return {Dot::kRows,
          kPanels,
          Dot::kInputs,
          sizeof(Record<Dot>),
          prepare<Dot>,
          Dot::kFormat == Format::int8 ? widen : nullptr,
          {tile_for<Dot, kPanels, kIndices + 1>()...}};
}

template <class Isa, class Dot>
constexpr MatmulKernel kMatmul =
    make_matmul<Dot, Isa::kPanelsAtOnce>(std::make_integer_sequence<int, Dot::kRows>());

// The format whose kernel serves this one. Each instance costs build time, so int8 takes those that
// are too slow to unpack in registers.
constexpr Format kernel_format(Format format) {
  if (format == Format::tq2_0) return Format::q2_0;
  const bool is_widened = format == Format::tq1_0 || describe(format).scaling == Scaling::grid;
  return is_widened ? Format::int8 : format;
}

// Isa gives kPanelsAtOnce, kFloatRows, its fastest Bf16Dot and Fp8Dot, and unless it has no
// integer products, ByteDot<format, run>.
template <class Isa, Format kFormat>
const MatmulKernel& matmul_of(const Layout& layout, bool exact) {
  constexpr int kRun = kCodingOf<kFormat>.run;
  const bool short_runs = kRun < kStep || layout.group < kStep;
  // With fp32 activations, quantized weights serve for checking, so few variants are compiled.
  constexpr int kCheckingRows = 2;
  if constexpr (kFormat == Format::bf16) {
    if (!exact) return kMatmul<Isa, typename Isa::Bf16Dot>;
  }
  if constexpr (is_plain_float(kFormat)) {
    return kMatmul<Isa, FloatDot<kFormat, Isa::kFloatRows>>;
  } else if constexpr (kFormat == Format::fp8) {
    if (exact) return kMatmul<Isa, FloatDot<kFormat, kCheckingRows>>;
    return kMatmul<Isa, typename Isa::Fp8Dot>;
  } else {
    if constexpr (requires { typename Isa::template ByteDot<Format::int8, kStep>; }) {
      constexpr Format kServing = kernel_format(kFormat);
      if (!exact && layout.group < kRun) {
        return kMatmul<Isa, typename Isa::template ByteDot<Format::int8, kStep / 2>>;
      }
      if (!exact) return kMatmul<Isa, typename Isa::template ByteDot<kServing, kRun>>;
    }
    return short_runs ? kMatmul<Isa, FloatDot<Format::int8, kCheckingRows, kStep / 2>>
                      : kMatmul<Isa, FloatDot<Format::int8, kCheckingRows>>;
  }
}

template <class Isa>
const MatmulKernel& choose_matmul(const Layout& layout, bool exact) {
  return with_format(layout.format, [&](auto format) -> const MatmulKernel& {
    return matmul_of<Isa, format.value>(layout, exact);
  });
}

}  // namespace
}  // namespace forerun
