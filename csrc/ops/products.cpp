#include "ops/products.h"

#include <utility>

#include "core/check.h"
#include "weights/chunks.h"

namespace forerun {
namespace {

// A long prompt's rows meet the weights in blocks that stay in the caches.
constexpr size_t kRowBlockBytes = 1 << 20;
// Claiming a task costs about as much as streaming a few hundred bytes.
constexpr size_t kLeastTaskBytes = 16 << 10;

// How many tasks are claimed as one, where there are plenty. Each claim starts its streams cold.
int bundle_of(int tasks, int threads) { return std::clamp(tasks / (16 * threads), 1, 4); }

bool same_permutation(const Matrix& a, const Matrix& b) {
  if (!a.permutation || !b.permutation) return a.permutation == b.permutation;
  return std::equal(a.permutation, a.permutation + a.layout.inputs, b.permutation);
}

bool same_balance(const Matrix& a, const Matrix& b) {
  return std::equal(a.data + a.layout.balance_start, a.data + a.layout.bytes,
                    b.data + b.layout.balance_start, b.data + b.layout.bytes);
}

}  // namespace

PlannedLinear::PlannedLinear(const Kernels& kernels, Linear layer, int inputs, bool exact)
    : matrix(std::move(layer.matrix)),
      bias(std::move(layer.bias)),
      kernel(&kernels.matmul(matrix.layout, exact)) {
  const Layout& layout = matrix.layout;
  check(layout.inputs == inputs, "a matrix's inputs differ from its input's width");
  check(bias.empty() || std::ssize(bias) == layout.outputs,
        "a bias differs in size from its matrix's outputs");
  if (!bias.empty()) bias.resize(out_stride());
  row_bytes = size_t{1} * layout.padded_inputs / kernel->step * kernel->record_bytes;
  tile_panels = layout.panels / kernel->panels;
  task_panels = static_cast<int>(kLeastTaskBytes / (layout.panel_bytes * layout.streams)) + 1;
  block_tiles = std::max<int>(4, kRowBlockBytes / (row_bytes * kernel->most_rows));
}

bool PlannedLinear::shares_input_with(const PlannedLinear& other) const {
  return kernel == other.kernel && row_bytes == other.row_bytes &&
         same_permutation(matrix, other.matrix) && same_balance(matrix, other.matrix);
}

void PlannedLinear::add_reads(int panel, size_t bytes, ReadAhead& reads) const {
  const Layout& layout = matrix.layout;
  const size_t tile_bytes = layout.bytes / tile_panels;
  const size_t left = tile_panels - panel;
  // Of panels that are too long, only the start.
  auto run_bytes = [&](size_t panel_bytes) {
    return std::min(left * panel_bytes, panel_bytes * bytes / tile_bytes);
  };
  for (int own = panel; own < layout.panels; own += tile_panels) {
    for (int stream = 0; stream < layout.streams; ++stream) {
      reads.add(matrix.line(own, stream), run_bytes(layout.panel_bytes));
    }
    reads.add(matrix.header(own, 0), run_bytes(layout.panel_header_bytes));
  }
}

void PreparedRows::fill(int row, const float* from) const {
  fill(row, from, {0, layer->matrix.layout.inputs});
}

void PreparedRows::fill(int row, const float* from, Columns columns) const {
  static_assert(kEpilogueColumns % kSuperblock == 0);
  const MatmulKernel& kernel = *layer->kernel;
  const int tile = tiling.tile_of(row);
  const int start = tiling.start(tile);
  const int rows = tiling.size(tile);
  const size_t record = size_t{1} * columns.first / kernel.step * rows + row - start;
  // To the kernel, the columns are all the inputs of a narrower matrix.
  Matrix part{layer->matrix.layout, layer->matrix.data, layer->matrix.permutation};
  Layout& layout = part.layout;
  layout.padded_inputs =
      (columns.end == layout.inputs ? layout.padded_inputs : columns.end) - columns.first;
  layout.inputs = columns.count();
  layout.balance_start += columns.first * sizeof(float);
  kernel.prepare(from + columns.first, part,
                 memory + start * layer->row_bytes + record * kernel.record_bytes, rows);
}

void Products::add(const PlannedLinear& layer, const PreparedRows& rows, float* out, size_t stride,
                   const Value* value) {
  const Tiling blocks(rows.tiling.tiles, layer.block_tiles);
  const int block_tasks = layer.block_tasks();
  products_.push_back({&layer, rows, out, stride, value, blocks, block_tasks, tasks_});
  tasks_ += blocks.tiles * block_tasks;
  outputs_ += layer.matrix.layout.outputs;
  bytes_ += layer.matrix.layout.bytes;
}

Products::Task Products::task_at(int index) const {
  const Product& product =
      take_turns() ? products_[index % 2]
                   : std::ranges::upper_bound(products_, index, {}, &Product::first_task)[-1];
  const PlannedLinear& layer = *product.layer;
  const int task = take_turns() ? index / 2 : index - product.first_task;
  const int first = task % product.block_tasks * layer.task_panels;
  return {&product, task / product.block_tasks, first,
          std::min(layer.tile_panels, first + layer.task_panels)};
}

std::vector<ReadAhead> Products::first_reads(int threads) const {
  std::vector<ReadAhead> reads(threads);
  const int turns = take_turns() ? 2 : 1;
  const int bundle = bundle_of(tasks_, threads);
  for (int thread = 0; thread < threads; ++thread) {
    const int first = ThreadPool::first_task(ceil_div(tasks_, bundle), thread, threads) * bundle;
    for (int index = first; index < std::min(first + turns, tasks_); ++index) {
      const Task task = task_at(index);
      task.product->layer->add_reads(task.first_panel, ReadAhead::kMostBytes / turns,
                                     reads[thread]);
    }
  }
  return reads;
}

void Products::run(const Pass& pass, LowRankProducts* adapted) const {
  const int bundle = pass.rows <= kMostEpilogueRows ? bundle_of(tasks_, pass.device.threads) : 1;
  auto tasks = [&](int first, int end, int thread) {
    run_tasks(pass, adapted, first * bundle, std::min(end * bundle, tasks_), thread);
  };
  if (are_narrow() && pass.is_short()) {
    tasks(0, ceil_div(tasks_, bundle), 0);
  } else {
    pass.device.pool().run_claims(ceil_div(tasks_, bundle), tasks, pass.upcoming);
  }
  pass.counts.weight_bytes += bytes_;
}

// A report waits for the stores before it, so consecutive tasks are reported a group at a time.
void Products::run_tasks(const Pass& pass, LowRankProducts* adapted, int first, int end,
                         int thread) const {
  constexpr int kGroupPanels = kEpilogueColumns / kPanel;
  Task unreported[2] = {};
  if (adapted) adapted->multiply_by_a();
  // Of two that take turns, all of one's tasks come first, so that its streams are long.
  const int turns = take_turns() ? 2 : 1;
  const int of_first = ceil_div(end - first, turns);
  for (int done = 0; done < end - first; ++done) {
    const int index = first + (done < of_first ? done * turns : (done - of_first) * turns + 1);
    const Task task = task_at(index);
    const Product& product = *task.product;
    for (int start = 0; adapted && start < product.layer->matrix.layout.panels;
         start += product.layer->tile_panels) {
      adapted->fetch_b(static_cast<int>(&product - products_.data()), start + task.first_panel,
                       start + task.end_panel);
    }
    for (int panel = task.first_panel; panel < task.end_panel; ++panel) {
      product.multiply(panel, product.blocks.start(task.block), product.blocks.size(task.block));
    }
    if (!pass.epilogue && !adapted) continue;
    Task& run = unreported[take_turns() ? index % 2 : 0];
    if (!run.product) run = task;
    run.end_panel = task.end_panel;
    if (run.end_panel == product.layer->tile_panels ||
        run.end_panel / kGroupPanels > run.first_panel / kGroupPanels) {
      finish(pass, adapted, std::exchange(run, {}), thread);
    }
  }
  for (const Task& run : unreported) {
    if (run.product) finish(pass, adapted, run, thread);
  }
}

void Products::finish(const Pass& pass, LowRankProducts* adapted, const Task& task,
                      int thread) const {
  const Product& product = *task.product;
  const int first_row = product.rows.tiling.start(product.blocks.start(task.block));
  const int end_row = product.rows.tiling.start(product.blocks.start(task.block + 1));
  const PlannedLinear& layer = *product.layer;
  for (int start = 0; start < layer.matrix.layout.panels; start += layer.tile_panels) {
    const int first = start + task.first_panel;
    const int end = start + task.end_panel;
    if (adapted) {
      const uint8_t* upcoming = layer.matrix.line(end, 0) + layer.matrix.layout.prefetch_bytes;
      adapted->add_b(static_cast<int>(&product - products_.data()), first_row, end_row, first, end,
                     product.out, product.stride, upcoming);
    }
    if (product.value) {
      pass.wrote(*product.value, end_row - first_row, {first * kPanel, end * kPanel}, thread);
    }
  }
}

// With several tiles, each prefetches its part of the next panel, so memory is never idle.
void Products::Product::multiply(int panel, int first_tile, int tiles) const {
  const Layout& layout = layer->matrix.layout;
  for_each_tile_chunk(*layer->kernel, layer->matrix, panel, [&](const Chunk* chunk) {
    for (int turn = 0; turn < tiles; ++turn) {
      const int row = rows.tiling.start(first_tile + turn);
      const size_t next_panel_part = layout.panel_bytes + layout.panel_bytes * turn / tiles;
      layer->kernel->tile[rows.tiling.size(first_tile + turn) - 1]({
          .matrix = &layer->matrix,
          .panel = panel,
          .rows = rows.tiling.size(first_tile + turn),
          .prepared = rows.memory + row * layer->row_bytes,
          .bias = layer->bias.empty() ? nullptr : layer->bias.data(),
          .out = out + row * stride,
          .out_stride = stride,
          .prefetch_start = tiles == 1 ? layout.prefetch_bytes : next_panel_part,
          .prefetch_divisor = tiles,
          .chunk = chunk,
      });
    }
  });
}

}  // namespace forerun
