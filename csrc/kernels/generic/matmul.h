// The matrix kernel. Each weight is unpacked once for all the rows of a tile, so while memory
// is the limit, further rows are free.
#pragma once

#include <numeric>
#include <utility>

#include "kernels/generic/records.h"

namespace forerun {
namespace {

template <class Dot, int kStep, int kPanels, int kRows>
class Tile {
 public:
  static void run(const TileTask& task) {
    Tile tile(task);
    Totals totals = {};
    if constexpr (is_integer(Dot::kFormat)) {
      tile.sum_groups(totals);
    } else {
      tile.sum_floats(totals);
    }
    FORERUN_UNROLL
    for (int column = 0; column < kColumns; ++column) {
      const int panel = task.panel + column / kPanelVectors * tile.panels_apart_;
      const int output = panel * kPanel + column % kPanelVectors * kLanes;
      FORERUN_UNROLL
      for (int row = 0; row < kRows; ++row) {
        Floats total = totals[row][column];
        if (task.bias) total += load<Floats>(task.bias + output);
        store(task.out + row * task.out_stride + output, total);
      }
    }
  }

 private:
  static constexpr int kColumns = kPanels * kPanelVectors;  // vectors of outputs
  static constexpr bool kInRuns = Dot::kFormat == Format::int6;
  // A piece is what is unpacked together: a line, or the three of a run.
  static constexpr int kPieceLines = kInRuns ? kRunLines : 1;
  static constexpr int kPieceInputs = kInRuns ? kRun : line_inputs(Dot::kFormat);
  static constexpr int kStepLines = kStep / kPieceInputs * kPieceLines;
  // A round is the fewest steps after which every stream has moved on equally far.
  static constexpr int kRoundSteps = kStreams / std::gcd(kStreams, kStepLines);
  static constexpr int kRoundBytes = kRoundSteps * kStepLines / kStreams * kCacheLine;
  using Sum = typename Dot::Sum;
  using Row = Record<Dot, kStep>;
  using Totals = Floats[kRows][kColumns];

  FORERUN_INLINE explicit Tile(const TileTask& task)
      : layout_(task.matrix->layout),
        panels_apart_(layout_.panels / kPanels),
        lines_(task.matrix->data + task.panel * layout_.panel_bytes),
        end_(lines_ + layout_.panel_bytes),
        ahead_(lines_ + task.prefetch_start),
        advance_(ceil_div(kRoundBytes, task.prefetch_divisor)),
        header_(task.matrix->data + layout_.headers_start +
                task.panel * layout_.panel_header_bytes),
        rows_(static_cast<const Row*>(task.prepared)) {}

  FORERUN_INLINE size_t offset_of(int panel, int line) const {
    const size_t in_stream = panel * panels_apart_ * layout_.panel_bytes;
    return line % kStreams * layout_.stream_bytes + in_stream + line / kStreams * kCacheLine;
  }

  // Prefetches go one to a line, in the order of the reads: bursts of them are a third slower.
  FORERUN_INLINE void add_step(int step, Sum (&sums)[kRows][kColumns]) const {
    FORERUN_UNROLL
    for (int piece = 0; piece < kStep / kPieceInputs; ++piece) {
      const uint8_t* lines[kPanels][kPieceLines];
      FORERUN_UNROLL
      for (int line = 0; line < kPieceLines; ++line) {
        FORERUN_UNROLL
        for (int panel = 0; panel < kPanels; ++panel) {
          const size_t offset = offset_of(panel, step * kStepLines + piece * kPieceLines + line);
          lines[panel][line] = lines_ + offset;
          prefetch(ahead_ + offset);
        }
      }
      FORERUN_UNROLL
      for (int part = 0; part < Dot::kParts; ++part) {
        decltype(Dot::unpack(lines_, 0, 0)) weights[kColumns];
        FORERUN_UNROLL
        for (int column = 0; column < kColumns; ++column) {
          const auto& own = lines[column / kPanelVectors];
          if constexpr (kInRuns) {
            weights[column] = Dot::unpack_run(own, part, column % kPanelVectors);
          } else {
            weights[column] = Dot::unpack(own[0], part, column % kPanelVectors);
          }
        }
        const int input = piece * kPieceInputs + part * (kPieceInputs / Dot::kParts);
        FORERUN_UNROLL
        for (int row = 0; row < kRows; ++row) {
          FORERUN_UNROLL
          for (int column = 0; column < kColumns; ++column) {
            Sum& sum = sums[row][column];
            sum = Dot::add(sum, weights[column], rows_[row].values + input);
          }
        }
      }
    }
  }

  FORERUN_INLINE void sum_floats(Totals& totals) {
    static_assert(kRoundSteps == 1);
    FORERUN_NO_UNROLL
    for (; lines_ < end_; lines_ += kRoundBytes, ahead_ += advance_, rows_ += kRows) {
      add_step(0, totals);
    }
  }

  FORERUN_INLINE const uint8_t* header_of(int column) const {
    return header_ + column / kPanelVectors * panels_apart_ * layout_.panel_header_bytes;
  }

  // totals += (the step's sums, in the activations' units) * scale + offset * activation total
  FORERUN_INLINE void add_scaled(const Sum (&sums)[kRows][kColumns], int group_left,
                                 Totals& totals) const {
    Floats scales[kColumns];
    FORERUN_UNROLL
    for (int column = 0; column < kColumns; ++column) {
      const uint8_t* header = header_of(column);
      const int lane = column % kPanelVectors * kLanes;
      if constexpr (kInRuns) {
        static_assert(kRun == kPanel, "a run's multipliers take as many bytes as it has inputs");
        const int done = kRun * kGroupRuns - group_left;
        const auto* multipliers = reinterpret_cast<const int8_t*>(header) + kPanel * 4 + done;
        if (lane == 0) prefetch(header + done + done / 4 + kPrefetchBytes);
        scales[column] =
            load<Floats>(header + lane * 4) * to_floats(load_bytes(multipliers + lane));
        continue;
      }
      if (lane == 0) prefetch(header + kPrefetchBytes);
      scales[column] =
          layout_.wide_scales ? load<Floats>(header + lane * 4) : load_halves(header + lane * 2);
    }
    FORERUN_UNROLL
    for (int row = 0; row < kRows; ++row) {
      FORERUN_UNROLL
      for (int column = 0; column < kColumns; ++column) {
        Floats sum = Dot::widen(sums[row][column]);
        if constexpr (kRoundsInputs<Dot>) {
          sum = multiply_add(sum, splat(rows_[row].scale), splat(rows_[row].correction));
        }
        totals[row][column] = multiply_add(sum, scales[column], totals[row][column]);
      }
    }
    if (kInRuns || !layout_.has_offsets) [[likely]]
      return;
    FORERUN_UNROLL
    for (int column = 0; column < kColumns; ++column) {
      const int lane = column % kPanelVectors * kLanes;
      const Floats offsets = load<Floats>(header_of(column) + layout_.scale_bytes + lane * 4);
      FORERUN_UNROLL
      for (int row = 0; row < kRows; ++row) {
        totals[row][column] = multiply_add(offsets, splat(rows_[row].total), totals[row][column]);
      }
    }
  }

  FORERUN_INLINE void sum_groups(Totals& totals) {
    int group_left = layout_.group;
    FORERUN_NO_UNROLL
    for (; lines_ < end_; lines_ += kRoundBytes, ahead_ += advance_) {
      FORERUN_UNROLL
      for (int step = 0; step < kRoundSteps; ++step, rows_ += kRows) {
        // The sums need all the registers, so the totals are kept in memory.
        if constexpr (kRows > Dot::kResidentRows) __asm__ volatile("" : : "r"(totals) : "memory");
        Sum sums[kRows][kColumns] = {};
        add_step(step, sums);
        add_scaled(sums, group_left, totals);
        if ((group_left -= kStep) == 0) {
          group_left = layout_.group;
          header_ += layout_.header_bytes;
        }
      }
    }
  }

  const Layout layout_;
  const size_t panels_apart_;
  const uint8_t* lines_;  // in the first stream
  const uint8_t* const end_;
  const uint8_t* ahead_;
  const size_t advance_;
  const uint8_t* header_;
  const Row* rows_;
};

template <class Dot, int kStep, int kPanels, int... kIndices>
constexpr MatmulKernel make_matmul(std::integer_sequence<int, kIndices...>) {
  return {Dot::kRows,
          kPanels,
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
  if constexpr (Dot::kFormat == Format::int6) {
    return kMatmul<Dot, kRun, kPanels>;
  } else if constexpr (is_integer(Dot::kFormat)) {
    return layout.group < kBlock ? kMatmul<Dot, kBlock / 2, kPanels>
                                 : kMatmul<Dot, kBlock, kPanels>;
  } else {
    return kMatmul<Dot, 8, kPanels>;  // a line or two of each stream
  }
}

// Isa gives kPanelsAtOnce, kFloatRows and its fastest Bf16Dot, Int8Dot, Int6Dot and Int4Dot.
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
    case Format::int6:
      if (exact) return matmul_of<FloatDot<Format::int6, kCheckingRows>, kPanels>(layout);
      return matmul_of<typename Isa::Int6Dot, kPanels>(layout);
  }
  __builtin_unreachable();
}

}  // namespace
}  // namespace forerun
