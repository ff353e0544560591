// The matrix kernel. Each weight is unpacked once for all the rows of a tile, so while memory
// is the limit, further rows are free.
#pragma once

#include "kernels/generic/records.h"

// GCC ignores the pragma if the loop's condition has a call in it.
#define FORERUN_EACH(index, count) \
  FORERUN_UNROLL                   \
  for (int index = 0, index##_end = (count); index < index##_end; ++index)

namespace forerun {
namespace {

// A `Unit` multiplies whole matrices in place of the dot: see avx512/amx.h. A tile that has one
// takes any count of rows up to kRows.
struct NoUnit {
  explicit NoUnit(int) {}
};

template <class Dot, int kPanels, int kRows, class Unit = NoUnit>
class Tile {
 public:
  static void run(const TileTask& task) {
    const Layout& layout = task.matrix->layout;
    const Chunk* chunk = kFormat == Format::int8 ? task.chunk : nullptr;
    auto output_of = [&](int column) {
      const int panel = task.panel + column / kPanelVectors * (layout.panels / kPanels);
      return panel * kPanel + column % kPanelVectors * kLanes;
    };
    Unit unit(task.rows);
    Tile tile(task, chunk, unit);
    Totals totals = {};
    if (chunk && chunk->first_input > 0) {
      FORERUN_EACH(column, kColumns) {
        const float* out = task.out + output_of(column);
        FORERUN_EACH(row, tile.row_count())
        totals[row][column] = load<Floats>(out + row * task.out_stride);
      }
    }

    if constexpr (is_plain_float(kFormat)) {
      tile.sum_floats(totals);
    } else if constexpr (kInSuperblocks<Dot>) {
      tile.sum_superblocks(totals);
    } else {
      tile.sum_groups(totals);
    }

    const bool is_whole = !chunk || chunk->first_input + chunk->inputs == layout.padded_inputs;
    const uint8_t* factors = task.matrix->data + layout.factors_start;
    FORERUN_EACH(column, kColumns) {
      const int output = output_of(column);
      // Both leave every bit as it is.
      Floats factor = splat(1), bias = splat(-0.f);
      if (is_whole && layout.has_factors) factor = load<Floats>(factors + output * sizeof(float));
      if (is_whole && task.bias) bias = load<Floats>(task.bias + output);
      FORERUN_EACH(row, tile.row_count()) {
        store(task.out + row * task.out_stride + output, totals[row][column] * factor + bias);
      }
    }
  }

 private:
  static constexpr Format kFormat = Dot::kFormat;
  static constexpr const Coding& kCoding = kCodingOf<kFormat>;
  static constexpr int kColumns = kPanels * kPanelVectors;  // vectors of outputs
  static constexpr int kStepLines = kCoding.bits * Dot::kInputs / kStep;
  static constexpr int kStepRounds = kStepLines / StepLines<kFormat>::kRound;
  static constexpr int kRuns = Dot::kInputs / Dot::kRun;  // in a step
  static constexpr int kRunParts = Dot::kParts / kRuns;
  static constexpr bool kHasUnit = !std::is_same_v<Unit, NoUnit>;
  using Operands = decltype(Dot::template unpack<0>({}, 0))[kColumns];
  using Sums = typename Dot::Sum[kRows][kColumns];
  using Totals = Floats[kRows][kColumns];

  FORERUN_INLINE Tile(const TileTask& task, const Chunk* chunk, Unit& unit)
      : unit_(unit), row_count_(task.rows) {
    const Layout& layout = chunk ? chunk->layout : task.matrix->layout;
    const uint8_t* data = chunk ? chunk->data : task.matrix->data;
    const int panel = chunk ? 0 : task.panel;
    lines_ = data + panel * layout.panel_bytes;
    line_stride_ = layout.line_stride;
    round_stride_ = layout.round_stride;
    lines_apart_ = layout.panels / kPanels * layout.panel_bytes;
    ahead_ = lines_ + task.prefetch_start;
    advance_ = ceil_div(kStepRounds * static_cast<int>(round_stride_), task.prefetch_divisor);
    // The two largest tiles are bound by arithmetic, so they are spared the branches.
    is_soon_ = kRows + 1 < Dot::kRows && layout.to_first_level && task.prefetch_divisor == 1;
    header_ = data + layout.headers_start + panel * layout.panel_header_bytes;
    headers_apart_ = layout.panels / kPanels * layout.panel_header_bytes;
    header_bytes_ = layout.header_bytes;
    group_ = layout.group;
    wide_scales_ = layout.wide_scales;
    has_offsets_ = layout.has_offsets;
    rows_ = static_cast<const Record<Dot>*>(task.prepared);
    if (chunk) rows_ += chunk->first_input / kStep * row_count();
    end_ = rows_ + (chunk ? chunk->inputs : layout.padded_inputs) / Dot::kInputs * row_count();
  }

  FORERUN_INLINE int row_count() const { return kHasUnit ? smaller(row_count_, kRows) : kRows; }
  FORERUN_INLINE int steps_left() const { return static_cast<int>((end_ - rows_) / row_count()); }

  FORERUN_INLINE StepLines<kFormat> lines_at(const uint8_t* first, int panel) const {
    return {first + panel * lines_apart_, line_stride_, round_stride_};
  }

  FORERUN_INLINE void next_step() {
    lines_ += kStepRounds * round_stride_;
    ahead_ += advance_;
    rows_ += row_count();
  }

  FORERUN_INLINE const uint8_t* header_of(int column) const {
    return header_ + column / kPanelVectors * headers_apart_;
  }

  // The sums need all the registers, so what they are added to is kept in memory.
  static FORERUN_INLINE void keep_in_memory(const void* array) {
    __asm__ volatile("" : : "r"(array) : "memory");
  }

  // Prefetches go one to a line, in the order of the reads: bursts of them are a third slower.
  template <int kPart>
  FORERUN_INLINE void unpack_part(Operands& weights) const {
    constexpr int kFirst = ceil_div(kPart * kStepLines, Dot::kParts);
    constexpr int kLines = ceil_div((kPart + 1) * kStepLines, Dot::kParts) - kFirst;
    FORERUN_EACH(line, kLines) {
      FORERUN_EACH(panel, kPanels)
      prefetch_weights(lines_at(ahead_, panel)[kFirst + line], is_soon_);
    }
    FORERUN_EACH(column, kColumns) {
      weights[column] = Dot::template unpack<kPart>(lines_at(lines_, column / kPanelVectors),
                                                    column % kPanelVectors);
    }
  }

  template <int kPart, int kEnd>
  FORERUN_INLINE void add_parts(Sums& sums) const {
    constexpr int kInput = kPart * (Dot::kInputs / Dot::kParts);
    Operands weights;
    unpack_part<kPart>(weights);
    FORERUN_EACH(row, kRows / Dot::kRowsAtOnce) {
      FORERUN_EACH(column, kColumns) {
        if constexpr (Dot::kRowsAtOnce == 2) {
          Dot::add(sums[2 * row][column], sums[2 * row + 1][column], weights[column],
                   rows_[2 * row].values + kInput, rows_[2 * row + 1].values + kInput);
        } else {
          sums[row][column] =
              Dot::add(sums[row][column], weights[column], rows_[row].values + kInput);
        }
      }
    }
    if constexpr (kPart + 1 < kEnd) add_parts<kPart + 1, kEnd>(sums);
  }

  // A dot that takes two rows at once mixes their sums, and this exchange is its own inverse.
  static FORERUN_INLINE void exchange_pairs(Sums& sums) {
    if constexpr (Dot::kRowsAtOnce == 2) {
      FORERUN_EACH(row, kRows / 2) {
        FORERUN_EACH(column, kColumns)
        Dot::exchange(sums[2 * row][column], sums[2 * row + 1][column]);
      }
    }
  }

  // Unpacks the next few steps for the unit, and has it multiply them.
  template <int... kPart>
  FORERUN_INLINE void feed_unit(std::integer_sequence<int, kPart...>) const {
    const int steps = smaller(Unit::kSteps, steps_left());
    Tile later = *this;
    FORERUN_NO_UNROLL
    for (int step = 0; step < steps; ++step, later.next_step()) {
      (later.template unpack_part<kPart>(unit_.weights[step][kPart]), ...);
    }
    unit_.multiply(rows_, steps);
  }

  // Returns a run's sums: `sums`, or the unit's.
  template <int kRun>
  FORERUN_INLINE const Sums& sum_run(Sums& sums) const {
    if constexpr (kHasUnit) {
      if (unit_.is_spent()) feed_unit(std::make_integer_sequence<int, Dot::kParts>());
      return unit_.take_sums();
    } else {
      FORERUN_EACH(row, kRows) {
        typename Dot::Sum start{};
        if constexpr (kRoundsInputs<Dot>) {
          if (Dot::kShift != Dot::kUnpackedShift) start = splat_word(&rows_[row].runs[kRun].start);
        }
        FORERUN_EACH(column, kColumns) sums[row][column] = start;
      }
      exchange_pairs(sums);
      add_parts<kRun * kRunParts, (kRun + 1) * kRunParts>(sums);
      exchange_pairs(sums);
      return sums;
    }
  }

  FORERUN_INLINE void sum_floats(Totals& totals) {
    FORERUN_NO_UNROLL
    for (; rows_ < end_; next_step()) {
      if constexpr (kHasUnit) {
        sum_run<0>(totals);  // the unit keeps adding to its own
      } else {
        add_parts<0, Dot::kParts>(totals);
      }
    }
    if constexpr (kHasUnit) unit_.store_totals(totals);
  }

  // totals += offsets * the total of the run's activations
  FORERUN_INLINE void add_offsets(Floats offsets, const Record<Dot>* rows, int run, int column,
                                  Totals& totals) const {
    FORERUN_EACH(row, row_count()) {
      const Floats total = splat(rows[row].runs[run].total);
      totals[row][column] = multiply_add(offsets, total, totals[row][column]);
    }
  }

  // totals += (a run's sums, in the activations' units) * scale, for each run of the step
  template <int kRun = 0>
  FORERUN_INLINE void add_scaled_runs(int& group_left, Totals& totals) {
    if constexpr (kRows > Dot::kResidentRows) keep_in_memory(totals);
    Sums own;
    const Sums& sums = sum_run<kRun>(own);
    Floats scales[kColumns];
    FORERUN_EACH(column, kColumns) {
      if (column % kPanelVectors == 0)
        prefetch_weights(header_of(column) + kPrefetchBytes, is_soon_);
      scales[column] =
          unpack_scale<kFormat>(header_of(column), wide_scales_, column % kPanelVectors);
    }
    FORERUN_EACH(row, row_count()) {
      FORERUN_EACH(column, kColumns) {
        Floats sum = Dot::widen(sums[row][column]);
        if constexpr (kRoundsInputs<Dot>) {
          sum = multiply_add(sum, splat(rows_[row].scale), splat(rows_[row].runs[kRun].correction));
        }
        totals[row][column] = multiply_add(sum, scales[column], totals[row][column]);
      }
    }
    if constexpr (is_integer(kFormat)) {
      if (kCoding.scaling == Scaling::chosen ? __builtin_expect(has_offsets_, false)
                                             : kCoding.offsets) {
        const int scale_bytes = kPanel * (wide_scales_ ? 4 : 2);
        FORERUN_EACH(column, kColumns) {
          add_offsets(
              unpack_offset<kFormat>(header_of(column), scale_bytes, 0, column % kPanelVectors),
              rows_, kRun, column, totals);
        }
      }
    }
    if (kRuns > 1 || kCoding.group == kStep || (group_left -= kStep) == 0) {
      group_left = group_;
      header_ += header_bytes_;
    }
    if constexpr (kRun + 1 < kRuns) add_scaled_runs<kRun + 1>(group_left, totals);
  }

  FORERUN_INLINE void sum_groups(Totals& totals) {
    int group_left = group_;
    FORERUN_NO_UNROLL
    for (; rows_ < end_; next_step()) add_scaled_runs(group_left, totals);
  }

  // wholes += a run's sums * multiplier, for each run of the step
  template <int kRun = 0>
  FORERUN_INLINE void add_multiplied_runs(int step, Sums& wholes) {
    if constexpr (kRows > Dot::kResidentRows) keep_in_memory(wholes);
    Sums own;
    const Sums& sums = sum_run<kRun>(own);
    FORERUN_EACH(column, kColumns) {
      const Ints factor = Dot::factor_of(unpack_multiplier<kFormat>(
          header_of(column), step * kRuns + kRun, column % kPanelVectors));
      FORERUN_EACH(row, row_count()) {
        wholes[row][column] = Dot::add_multiple(wholes[row][column], sums[row][column], factor);
      }
    }
    if constexpr (kRun + 1 < kRuns) add_multiplied_runs<kRun + 1>(step, wholes);
  }

  // The one step in floats that a superblock takes. `rows` are those of its first step.
  FORERUN_INLINE void add_superblock(const Sums& wholes, const Record<Dot>* rows, int steps,
                                     Totals& totals) const {
    Floats scales[kColumns];
    Totals parts;
    FORERUN_EACH(column, kColumns) {
      scales[column] = header_halves(header_of(column), column % kPanelVectors);
      FORERUN_EACH(row, row_count())
      parts[row][column] = to_floats(wholes[row][column]) * scales[column];
    }
    const int offset_runs = kCoding.offsets ? steps * kRuns : 0;
    FORERUN_NO_UNROLL
    for (int run = 0; run < offset_runs; ++run) {
      FORERUN_EACH(column, kColumns) {
        const int vector = column % kPanelVectors;
        Floats offsets = unpack_offset<kFormat>(header_of(column), 0, run, vector);
        if constexpr (Dot::kShift != 0) {
          const Floats multiplier =
              to_floats(unpack_multiplier<kFormat>(header_of(column), run, vector));
          offsets = multiply_add(multiplier, scales[column] * float{Dot::kShift}, offsets);
        }
        add_offsets(offsets, rows + run / kRuns * row_count(), run % kRuns, column, parts);
      }
    }
    FORERUN_EACH(row, row_count()) {
      FORERUN_EACH(column, kColumns) {
        totals[row][column] =
            multiply_add(parts[row][column], splat(rows[row].scale), totals[row][column]);
      }
    }
  }

  FORERUN_INLINE void sum_superblocks(Totals& totals) {
    constexpr int kHeaderBytes =
        multipliers_start(kCoding, kSuperblock / Dot::kRun, kCoding.offsets);
    FORERUN_NO_UNROLL
    for (; rows_ < end_; header_ += kHeaderBytes) {
      const Record<Dot>* rows = rows_;
      const int steps = smaller(kSuperblockSteps, steps_left());
      Sums wholes = {};
      FORERUN_NO_UNROLL
      for (int step = 0; step < steps; ++step, next_step()) {
        FORERUN_EACH(panel, kPanels) {
          const uint8_t* header = header_ + panel * headers_apart_;
          prefetch_weights(header + step * (kHeaderBytes / kSuperblockSteps) + kPrefetchBytes,
                           is_soon_);
        }
        add_multiplied_runs(step, wholes);
      }
      if constexpr (kRows > 2) keep_in_memory(totals);
      add_superblock(wholes, rows, steps, totals);
    }
  }

  Unit& unit_;
  int row_count_;
  const uint8_t* lines_;  // in the first stream
  size_t line_stride_;
  size_t round_stride_;
  size_t lines_apart_;  // of the tile's panels
  const uint8_t* ahead_;
  size_t advance_;
  bool is_soon_;
  const uint8_t* header_;
  size_t headers_apart_;
  int header_bytes_;
  int group_;
  bool wide_scales_;
  bool has_offsets_;
  const Record<Dot>* rows_;
  const Record<Dot>* end_;
};

}  // namespace
}  // namespace forerun
