#include <algorithm>
#include <utility>

#include "core/check.h"
#include "ops/ops.h"

namespace forerun {
namespace {

// A long prompt's rows meet the weights in blocks that stay in the caches.
constexpr size_t kRowBlockBytes = 1 << 20;
// Claiming a task costs about as much as streaming a few hundred bytes.
constexpr size_t kLeastTaskBytes = 16 << 10;

struct Product {
  Linear layer;
  Value out;
};

// Rows split evenly over the fewest tiles that hold them.
struct Tiling {
  Tiling(int rows, int most_rows) : rows(rows), tiles(ceil_div(rows, most_rows)) {}
  int start(int tile) const { return static_cast<int>(int64_t{rows} * tile / tiles); }
  int size(int tile) const { return start(tile + 1) - start(tile); }

  int rows;
  int tiles;
};

bool same_permutation(const Matrix& a, const Matrix& b) {
  if (!a.permutation || !b.permutation) return a.permutation == b.permutation;
  return std::equal(a.permutation, a.permutation + a.layout.inputs, b.permutation);
}

bool same_balance(const Matrix& a, const Matrix& b) {
  return std::equal(a.data + a.layout.balance_start, a.data + a.layout.bytes,
                    b.data + b.layout.balance_start, b.data + b.layout.bytes);
}

// Products that read one input in the same prepared form.
class SharedInput {
 public:
  SharedInput(Value x, const MatmulKernel& kernel, Product first) : x_(x), kernel_(kernel) {
    const Layout& layout = first.layer.matrix.layout;
    row_bytes_ = size_t{1} * layout.padded_inputs / kernel.step * kernel.record_bytes;
    task_panels_ = static_cast<int>(kLeastTaskBytes / (layout.panel_bytes * kStreams)) + 1;
    add(std::move(first));
  }

  bool suits(const Matrix& matrix, const MatmulKernel& kernel) const {
    const Matrix& first = products_[0].layer.matrix;
    return &kernel == &kernel_ && same_permutation(matrix, first) &&
           matrix.layout.padded_inputs == first.layout.padded_inputs && same_balance(matrix, first);
  }

  void add(Product product) {
    first_tasks_.push_back(first_tasks_.back() + ceil_div(leading_panels(product), task_panels_));
    products_.push_back(std::move(product));
  }

  std::vector<Value> outputs() const {
    std::vector<Value> values;
    for (const Product& product : products_) values.push_back(product.out);
    return values;
  }

  void operator()(const Pass& pass) const {
    const Tiling tiling(pass.rows, kernel_.most_rows);
    uint8_t* prepared = prepare(pass, tiling);

    const int block_tiles = std::max<int>(4, kRowBlockBytes / (row_bytes_ * kernel_.most_rows));
    const Tiling blocks(tiling.tiles, block_tiles);
    const int tasks_per_block = first_tasks_.back();
    pass.device.pool().run(blocks.tiles * tasks_per_block, [&](int index, int) {
      const int block = index / tasks_per_block;
      const int task = index % tasks_per_block;
      const auto after = std::upper_bound(first_tasks_.begin(), first_tasks_.end(), task);
      const Product& product = products_[after - first_tasks_.begin() - 1];
      const int first = (task - after[-1]) * task_panels_;
      const int end = std::min(leading_panels(product), first + task_panels_);
      for (int panel = first; panel < end; ++panel) {
        multiply(pass, product, panel, prepared, tiling, blocks.start(block), blocks.size(block));
      }
    });
  }

 private:
  // The panels that a tile can be given.
  int leading_panels(const Product& product) const {
    return product.layer.matrix.layout.panels / kernel_.panels;
  }

  uint8_t* prepare(const Pass& pass, const Tiling& tiling) const {
    uint8_t* prepared = pass.device.scratch().shared.reserve<uint8_t>(row_bytes_ * pass.rows);
    pass.device.pool().run(tiling.tiles, [&](int tile, int) {
      const int start = tiling.start(tile);
      for (int row = 0; row < tiling.size(tile); ++row) {
        uint8_t* records = prepared + start * row_bytes_ + row * kernel_.record_bytes;
        kernel_.prepare(pass.row(x_, start + row), products_[0].layer.matrix, records,
                        tiling.size(tile));
      }
    });
    return prepared;
  }

  // With several tiles, each prefetches its part of the next panel, so memory is never idle.
  void multiply(const Pass& pass, const Product& product, int panel, const uint8_t* prepared,
                const Tiling& tiling, int first_tile, int tiles) const {
    const Layout& layout = product.layer.matrix.layout;
    for (int turn = 0; turn < tiles; ++turn) {
      const int row = tiling.start(first_tile + turn);
      const size_t next_panel_part = layout.panel_bytes + layout.panel_bytes * turn / tiles;
      kernel_.tile[tiling.size(first_tile + turn) - 1]({
          .matrix = &product.layer.matrix,
          .panel = panel,
          .prepared = prepared + row * row_bytes_,
          .bias = product.layer.bias.empty() ? nullptr : product.layer.bias.data(),
          .out = pass.row(product.out, row),
          .out_stride = static_cast<size_t>(product.out.stride()),
          .prefetch_start = tiles == 1 ? kPrefetchBytes : next_panel_part,
          .prefetch_divisor = tiles,
      });
    }
  }

  Value x_;
  const MatmulKernel& kernel_;
  size_t row_bytes_;
  int task_panels_;
  std::vector<Product> products_;
  std::vector<int> first_tasks_{0};  // by product, then the total
};

}  // namespace

std::vector<LinearStep> plan_linears(const Kernels& kernels, Value x, std::vector<Linear> layers,
                                     const std::vector<Value>& results, bool exact) {
  std::vector<SharedInput> groups;
  for (size_t index = 0; index < layers.size(); ++index) {
    Linear& layer = layers[index];
    const Matrix matrix = layer.matrix;
    check(matrix.layout.inputs == x.width, "a matrix's inputs differ from its input's width");
    check(layer.bias.empty() || std::ssize(layer.bias) == matrix.layout.outputs,
          "a bias differs in size from its matrix's outputs");
    const Value out = results[index];
    check(matrix.layout.outputs == out.width, "a matrix's outputs differ from its result's width");
    if (!layer.bias.empty()) layer.bias.resize(out.stride());

    const MatmulKernel& kernel = kernels.matmul(matrix.layout, exact);
    if (!groups.empty() && groups.back().suits(matrix, kernel)) {
      groups.back().add({std::move(layer), out});
    } else {
      groups.emplace_back(x, kernel, Product{std::move(layer), out});
    }
  }
  std::vector<LinearStep> steps;
  for (const SharedInput& group : groups) steps.push_back({group.outputs(), group});
  return steps;
}

std::vector<Value> linears(Program& program, Value x, std::vector<Linear> layers, bool exact) {
  std::vector<Value> results;
  for (const Linear& layer : layers) {
    results.push_back(program.new_value(layer.matrix.layout.outputs));
  }
  for (LinearStep& step :
       plan_linears(program.device.kernels, x, std::move(layers), results, exact)) {
    program.append("linear", {x}, std::move(step.writes), std::move(step.action));
  }
  return results;
}

}  // namespace forerun
