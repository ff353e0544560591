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

ReadAhead PlannedLinear::reads_from(int panel) const {
  const Layout& layout = matrix.layout;
  const size_t tile_bytes = layout.bytes / tile_panels;
  const size_t left = tile_panels - panel;
  // Of panels that are too long, only the start.
  auto run_bytes = [&](size_t panel_bytes) {
    return std::min(left * panel_bytes, panel_bytes * ReadAhead::kMostBytes / tile_bytes);
  };
  ReadAhead reads;
  for (int own = panel; own < layout.panels; own += tile_panels) {
    for (int stream = 0; stream < layout.streams; ++stream) {
      reads.add(matrix.line(own, stream), run_bytes(layout.panel_bytes));
    }
    reads.add(matrix.header(own, 0), run_bytes(layout.panel_header_bytes));
  }
  return reads;
}

void Products::add(const PlannedLinear& layer, const PreparedRows& rows, float* out,
                   size_t stride) {
  const Tiling blocks(rows.tiling.tiles, layer.block_tiles);
  const int block_tasks = layer.block_tasks();
  products_.push_back({&layer, rows, out, stride, blocks, block_tasks, tasks_});
  tasks_ += blocks.tiles * block_tasks;
  outputs_ += layer.matrix.layout.outputs;
  bytes_ += layer.matrix.layout.bytes;
}

std::vector<ReadAhead> Products::first_reads(int threads) const {
  std::vector<ReadAhead> reads;
  for (int thread = 0; thread < threads; ++thread) {
    const int task = ThreadPool::first_task(tasks_, thread, threads);
    const Product& product = product_of(task);
    const int in_block = (task - product.first_task) % product.block_tasks;
    reads.push_back(product.layer->reads_from(in_block * product.layer->task_panels));
  }
  return reads;
}

void Products::run(const Pass& pass) const {
  auto run_task = [&](int index, int) {
    const Product& product = product_of(index);
    const PlannedLinear& layer = *product.layer;
    const int task = index - product.first_task;
    const int block = task / product.block_tasks;
    const int first = task % product.block_tasks * layer.task_panels;
    const int end = std::min(layer.tile_panels, first + layer.task_panels);
    for (int panel = first; panel < end; ++panel) {
      product.multiply(panel, product.blocks.start(block), product.blocks.size(block));
    }
  };
  if (are_narrow()) {
    pass.share_if_long(tasks_, run_task);
  } else {
    pass.share(tasks_, run_task);
  }
  pass.counts.weight_bytes += bytes_;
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
