// The matrix kernel. Each weight is unpacked once for all the rows of a tile, so while memory
// is the limit, further rows are free.
#pragma once

#include <utility>

#include "kernels/generic/records.h"

namespace forerun {
namespace {

// The registers hold sums for kPanels panels. If that is less than the strip, its panels take short
// turns: memory serves a core's two streams about a sixth faster than one.
template <class Dot, int kStep, int kPanels, int kRows>
class Tile {
 public:
  static void run(const TileTask& task) {
    Totals totals[kTurns] = {};
    if constexpr (is_integer(Dot::kFormat)) {
      sum_groups(task, totals);
    } else {
      sum_floats(task, totals);
    }
    for (int row = 0; row < kRows; ++row) {
      for (int column = 0; column < kTurns * kColumns; ++column) {
        Floats total = totals[column / kColumns][row][column % kColumns];
        if (task.bias) total += load<Floats>(task.bias + column * kLanes);
        store(task.out + row * task.out_stride + column * kLanes, total);
      }
    }
  }

 private:
  static constexpr int kTurns = kStripPanels / kPanels;
  static constexpr int kColumns = kPanels * kPanelVectors;  // vectors of outputs
  static constexpr int kLineInputs = 32 / bits_of(Dot::kFormat);
  static constexpr int kStepLines = kStep / kLineInputs;
  static constexpr int kStepBytes = kStepLines * kCacheLine;
  using Sum = typename Dot::Sum;
  using Row = Record<Dot, kStep>;
  using Totals = Floats[kRows][kColumns];

  // Past the end of its panel, each stream goes on in the same panel of the next strip.
  template <int kLines>
  static FORERUN_INLINE void prefetch(const uint8_t* panels, size_t offset, size_t panel_bytes) {
    if (offset >= panel_bytes) offset += (kStripPanels - 1) * panel_bytes;
    FORERUN_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      FORERUN_UNROLL
      for (int line = 0; line < kLines; ++line) {
        __builtin_prefetch(panels + offset + panel * panel_bytes + line * kCacheLine);
      }
    }
  }

  static FORERUN_INLINE void copy(const Totals& from, Totals& to) {
    FORERUN_UNROLL
    for (int row = 0; row < kRows; ++row) {
      FORERUN_UNROLL
      for (int column = 0; column < kColumns; ++column) to[row][column] = from[row][column];
    }
  }

  static FORERUN_INLINE void add_step(const uint8_t* lines, size_t panel_bytes, const Row* rows,
                                      Sum (&sums)[kRows][kColumns]) {
    FORERUN_UNROLL
    for (int line = 0; line < kStepLines; ++line) {
      FORERUN_UNROLL
      for (int part = 0; part < Dot::kParts; ++part) {
        decltype(Dot::unpack(lines, 0, 0)) weights[kColumns];
        FORERUN_UNROLL
        for (int column = 0; column < kColumns; ++column) {
          const uint8_t* panel = lines + column / kPanelVectors * panel_bytes;
          weights[column] = Dot::unpack(panel + line * kCacheLine, part, column % kPanelVectors);
        }
        const int input = line * kLineInputs + part * (kLineInputs / Dot::kParts);
        FORERUN_UNROLL
        for (int row = 0; row < kRows; ++row) {
          FORERUN_UNROLL
          for (int column = 0; column < kColumns; ++column) {
            Sum& sum = sums[row][column];
            sum = Dot::add(sum, weights[column], rows[row].values + input);
          }
        }
      }
    }
  }

  static FORERUN_INLINE void sum_floats(const TileTask& task, Totals (&totals)[kTurns]) {
    constexpr int kTurnSteps = 64 / kStep;  // long enough to pay for swapping the sums
    const size_t panel_bytes = task.layout->panel_bytes;
    const size_t advance = ceil_div(kStepBytes, task.prefetch_divisor);
    const int steps = task.layout->padded_inputs / kStep;
    for (int first = 0; first < steps; first += kTurnSteps) {
      const size_t end = smaller(steps, first + kTurnSteps);
      FORERUN_NO_UNROLL
      for (int turn = 0; turn < kTurns; ++turn) {
        const uint8_t* panels = task.strip + turn * kPanels * panel_bytes;
        Totals sums;
        copy(totals[turn], sums);
        FORERUN_NO_UNROLL
        for (size_t step = first; step < end; ++step) {
          const Row* rows = static_cast<const Row*>(task.prepared) + step * kRows;
          prefetch<kStepLines>(panels, task.prefetch_start + step * advance, panel_bytes);
          add_step(panels + step * kStepBytes, panel_bytes, rows, sums);
        }
        copy(sums, totals[turn]);
      }
    }
  }

  // totals += (the step's sums, in the activations' units) * scale + offset * activation total
  static FORERUN_INLINE void add_scaled(const Layout& layout, const uint8_t* header,
                                        const Row* rows, const Sum (&sums)[kRows][kColumns],
                                        Totals& totals) {
    Floats scales[kColumns];
    FORERUN_UNROLL
    for (int column = 0; column < kColumns; ++column) {
      const uint8_t* panel = header + column / kPanelVectors * layout.panel_bytes;
      const int lane = column % kPanelVectors * kLanes;
      scales[column] =
          layout.wide_scales ? load<Floats>(panel + lane * 4) : load_halves(panel + lane * 2);
    }
    FORERUN_UNROLL
    for (int row = 0; row < kRows; ++row) {
      FORERUN_UNROLL
      for (int column = 0; column < kColumns; ++column) {
        Floats sum = Dot::widen(sums[row][column]);
        if constexpr (kRoundsInputs<Dot>) {
          sum = multiply_add(sum, splat(rows[row].scale), splat(rows[row].correction));
        }
        totals[row][column] = multiply_add(sum, scales[column], totals[row][column]);
      }
    }
    if (!layout.has_offsets) return;
    FORERUN_UNROLL
    for (int column = 0; column < kColumns; ++column) {
      const uint8_t* panel = header + column / kPanelVectors * layout.panel_bytes;
      const int lane = column % kPanelVectors * kLanes;
      const Floats offsets = load<Floats>(panel + layout.scale_bytes + lane * 4);
      FORERUN_UNROLL
      for (int row = 0; row < kRows; ++row) {
        totals[row][column] = multiply_add(offsets, splat(rows[row].total), totals[row][column]);
      }
    }
  }

  static FORERUN_INLINE void sum_groups(const TileTask& task, Totals (&totals)[kTurns]) {
    const Layout layout = *task.layout;
    const int steps = layout.group / kStep;
    const size_t advance = ceil_div(layout.group_bytes, steps * task.prefetch_divisor);
    const Row* rows = static_cast<const Row*>(task.prepared);
    size_t ahead = task.prefetch_start;
    for (size_t offset = 0; offset < layout.panel_bytes; offset += layout.group_bytes) {
      for (int step = 0; step < steps; ++step) {
        FORERUN_NO_UNROLL
        for (int turn = 0; turn < kTurns; ++turn) {
          const uint8_t* panels = task.strip + turn * kPanels * layout.panel_bytes;
          const uint8_t* lines = panels + offset + layout.header_bytes + step * kStepBytes;
          prefetch<kStepLines + 1>(panels, ahead, layout.panel_bytes);
          Sum sums[kRows][kColumns] = {};
          // Hides that the turns read the same activations, which do not fit the registers.
          __asm__ volatile("" : "+r"(rows));
          add_step(lines, layout.panel_bytes, rows, sums);
          add_scaled(layout, panels + offset, rows, sums, totals[turn]);
        }
        ahead += advance;
        rows += kRows;
      }
    }
  }
};

template <class Dot, int kStep, int kPanels, int... kIndices>
constexpr MatmulKernel make_matmul(std::integer_sequence<int, kIndices...>) {
  return {Dot::kRows,
          kStep,
          sizeof(Record<Dot, kStep>),
          prepare<Dot, kStep>,
          {Tile<Dot, kStep, kPanels, kIndices + 1>::run...}};
}

template <class Dot, int kStep, int kPanels>
constexpr MatmulKernel kMatmul =
    make_matmul<Dot, kStep, kPanels>(std::make_integer_sequence<int, Dot::kRows>());

template <class Dot, int kPanels>
const MatmulKernel& matmul_of(const Layout& layout) {
  if constexpr (is_integer(Dot::kFormat)) {
    return layout.group < kBlock ? kMatmul<Dot, kBlock / 2, kPanels>
                                 : kMatmul<Dot, kBlock, kPanels>;
  } else {
    // Four lines a step in the 16-bit formats: prefetches are spread thinly through the work.
    return kMatmul<Dot, 8, kPanels>;
  }
}

// Isa gives kPanelsAtOnce, kFloatRows and its fastest Bf16Dot, Int8Dot and Int4Dot.
template <class Isa>
const MatmulKernel& choose_matmul(const Layout& layout, bool exact) {
  constexpr int kPanels = Isa::kPanelsAtOnce;
  constexpr int kRows = Isa::kFloatRows;
  // Integer weights with fp32 activations serve for checking, so few variants are compiled.
  constexpr int kCheckingRows = 2;
  switch (layout.format) {
    case Format::f32:
      return matmul_of<FloatDot<Format::f32, kRows>, kPanels>(layout);
    case Format::f16:
      return matmul_of<FloatDot<Format::f16, kRows>, kPanels>(layout);
    case Format::bf16:
      if (exact) return matmul_of<FloatDot<Format::bf16, kRows>, kPanels>(layout);
      return matmul_of<typename Isa::Bf16Dot, kPanels>(layout);
    case Format::int8:
      if (exact) return matmul_of<FloatDot<Format::int8, kCheckingRows>, kPanels>(layout);
      return matmul_of<typename Isa::Int8Dot, kPanels>(layout);
    case Format::int4:
      if (exact) return matmul_of<FloatDot<Format::int4, kCheckingRows>, kPanels>(layout);
      return matmul_of<typename Isa::Int4Dot, kPanels>(layout);
  }
  __builtin_unreachable();
}

}  // namespace
}  // namespace forerun
