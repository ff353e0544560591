#include "ops/sketch.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <numeric>

#include "core/check.h"
#include "ops/products.h"
#include "weights/chunks.h"

namespace forerun {
namespace {

// An input's weight in the count is a power of two up to 2^kMostShift. The lightest inputs that
// are read weigh a little under one unit.
constexpr int kMostShift = 4;
constexpr float kUnitOverLightest = 1.3f;
constexpr int kMostReadInputs = (1 << (kMostCountPlanes - kMostShift)) - kSignGroup;

using Ranked = std::pair<float, int>;  // a size, and whose it is

// One row in the form that the sketch is multiplied with.
struct Query {
  std::vector<SignGroup> groups;  // the lightest first, so that early carries end soon
  float along[kSketchAxes];
  float offset;
  float unit;
  float half_count;
};

// In eight chains, which the compiler may then hold in vectors.
float dot(const float* a, const float* b, int count) {
  float sums[8] = {};
  for (int i = 0; i + 8 <= count; i += 8) {
    for (int lane = 0; lane < 8; ++lane) sums[lane] += a[i + lane] * b[i + lane];
  }
  const int rest = count / 8 * 8;
  return std::inner_product(a + rest, a + count, b + rest, std::accumulate(sums, sums + 8, 0.f));
}

struct SketchedLinear {
  void operator()(const Pass& pass) const {
    ThreadPool& pool = pass.device.pool();
    const Kernels& kernels = pass.device.kernels;
    const int blocks = ceil_div(out.width, kSketchBlock);
    const int count = sketch.exact_outputs;
    uint8_t* prepared = pass.device.scratch().shared.reserve<uint8_t>(layer.row_bytes * pass.rows);
    const std::vector<float*> spare =
        pass.device.scratch().for_each_thread(std::max(kSketchBlock, x.width));

    std::vector<Query> queries(
        pass.rows, {std::vector<SignGroup>(sketch.read_inputs / kSignGroup), {}, 0, 0, 0});
    std::vector<std::vector<Ranked>> ranked(pool.threads(),
                                            std::vector<Ranked>(std::max(x.width, count)));
    pool.run(pass.rows, [&](int row, int thread) {
      PreparedRows(layer, 1, prepared + row * layer.row_bytes).fill(0, pass.row(x, row));
      make_query(kernels, pass.row(x, row), spare[thread], ranked[thread], queries[row]);
    });

    pool.run(blocks * pass.rows, [&](int task, int thread) {
      const size_t block = task / pass.rows, first = block * kSketchBlock;
      const Query& query = queries[task % pass.rows];
      kernels.estimate({
          .signs = sketch.signs.data() + first / 32 * x.width,
          .coordinates = sketch.coordinates.data() + first * kSketchAxes,
          .scales = sketch.scales.data() + first,
          .groups = query.groups.data(),
          .group_count = static_cast<int>(query.groups.size()),
          .along = query.along,
          .offset = query.offset,
          .unit = query.unit,
          .half_count = query.half_count,
          .out = spare[thread],
      });
      const int size = smaller(kSketchBlock, out.width - static_cast<int>(first));
      if (!layer.bias.empty()) kernels.add_scaled(&layer.bias[first], 1, size, spare[thread]);
      std::copy_n(spare[thread], size, pass.row(out, task % pass.rows) + first);
    });

    std::vector<int> tiles(size_t{1} * pass.rows * count, -1);
    pool.run(pass.rows, [&](int row, int thread) {
      choose_tiles(kernels, pass.row(out, row), ranked[thread].data(),
                   &tiles[size_t{1} * row * count]);
    });
    pool.run(static_cast<int>(tiles.size()), [&](int task, int) {
      if (tiles[task] < 0) return;
      const int row = task / count;
      for_each_tile_chunk(*layer.kernel, layer.matrix, tiles[task], [&](const Chunk* chunk) {
        layer.kernel->tile[0]({
            .matrix = &layer.matrix,
            .panel = tiles[task],
            .rows = 1,
            .prepared = prepared + row * layer.row_bytes,
            .bias = layer.bias.empty() ? nullptr : layer.bias.data(),
            .out = pass.row(out, row),
            .out_stride = static_cast<size_t>(out.stride()),
            .prefetch_start = kPrefetchBytes / 3,  // the next panel is not wanted
            .prefetch_divisor = 1,
            .chunk = chunk,
        });
      });
    });
  }

  void make_query(const Kernels& kernels, const float* row, float* rest,
                  std::vector<Ranked>& ranked, Query& query) const {
    const int inputs = x.width;
    const auto vector = [&](size_t index) { return sketch.vectors.data() + index * inputs; };
    const float *mean = vector(kSketchAxes), *input_scales = vector(kSketchAxes + 1);
    const float* axis_scales = sketch.scales.last(kSketchAxes).data();
    query.offset = dot(row, mean, inputs);
    std::copy_n(row, inputs, rest);
    for (int axis = 0; axis < kSketchAxes; ++axis) {
      const float along = dot(row, vector(axis), inputs);
      kernels.add_scaled(vector(axis), -along, inputs, rest);
      query.along[axis] = along * axis_scales[axis];
    }
    for (int input = 0; input < inputs; ++input) {
      const float size = std::abs(rest[input] * input_scales[input]);
      ranked[input] = {std::isfinite(size) ? size : 0.f, input};
    }
    const auto end = ranked.begin() + inputs, first = end - sketch.read_inputs;
    std::nth_element(ranked.begin(), first, end);
    std::sort(first, end);

    const float unit = first->first * kUnitOverLightest;
    auto next = first;
    unsigned total = 0;
    for (SignGroup& group : query.groups) {
      const float middle = next[kSignGroup / 2].first;
      group.shift = 0;
      while (group.shift < kMostShift && middle > unit * std::sqrt(2.f) * (1 << group.shift)) {
        ++group.shift;
      }
      total += kSignGroup << group.shift;
      group.planes = std::bit_width(total);
      for (int i = 0; i < kSignGroup; ++i, ++next) {
        group.inputs[i] = next->second;
        group.flips[i] = rest[next->second] < 0 ? ~0u : 0u;
      }
    }
    query.unit = 2 * unit;
    query.half_count = total / 2.f;
  }

  // Lists, each once, the tiles that hold the best estimates. `best` is room for a heap of those.
  void choose_tiles(const Kernels& kernels, const float* estimates, Ranked* best,
                    int* tiles) const {
    const int count = sketch.exact_outputs;
    std::fill_n(best, count, Ranked{-INFINITY, 0});
    for (int output = 0;
         (output = kernels.next_above(estimates, output, out.width, best->first)) < out.width;
         ++output) {
      std::pop_heap(best, best + count, std::greater());
      best[count - 1] = {estimates[output], output};
      std::push_heap(best, best + count, std::greater());
    }
    for (int i = 0; i < count; ++i) tiles[i] = best[i].second / kPanel % layer.tile_panels;
    std::sort(tiles, tiles + count);
    std::fill(std::unique(tiles, tiles + count), tiles + count, -1);
  }

  Value x;
  PlannedLinear layer;
  Sketch sketch;
  Value out;
};

}  // namespace

Value sketched_linear(Program& program, Value x, Linear given, Sketch sketch, bool exact) {
  PlannedLinear layer(program.device.kernels, std::move(given), x.width, exact);
  const size_t inputs = x.width, outputs = round_up(layer.matrix.layout.outputs, kSketchBlock);
  check(sketch.signs.size() == outputs / 32 * inputs &&
            sketch.coordinates.size() == outputs * kSketchAxes &&
            sketch.scales.size() == outputs + kSketchAxes &&
            sketch.vectors.size() == (kSketchAxes + 2) * inputs,
        "a sketch differs in size from its matrix");
  check(sketch.read_inputs >= kSignGroup && sketch.read_inputs % kSignGroup == 0 &&
            sketch.read_inputs <= smaller(x.width, kMostReadInputs),
        "a sketch reads whole groups of eight of its inputs, and at most 4,088");
  check(sketch.exact_outputs >= 1 && sketch.exact_outputs <= 1024,
        "a sketch chooses 1 to 1,024 outputs");
  const Value out = program.new_value(layer.matrix.layout.outputs);
  program.append("sketch", {x}, {out}, SketchedLinear{x, std::move(layer), std::move(sketch), out});
  return out;
}

}  // namespace forerun
