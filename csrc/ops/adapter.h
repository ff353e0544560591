// A LoRA adapter's weights: for some of a model's matrices, two thin factors.
//
// A factor is panels of [inputs][16 outputs], one after another. The matrix kernel reads that as
// f16 or f32 in one stream. Inputs are padded only to the kernel's own step, since the usual 32
// would double the bytes of rank 16.
#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "core/buffer.h"
#include "kernels/kernels.h"

namespace forerun {

constexpr int kLargestRank = 1024;
// A's inputs are summed in segments of this many, so that several threads can share one product.
constexpr int kRankSegment = 1024;

class Factor {
 public:
  Factor(const MatmulKernel& kernel, Format format, int outputs, int inputs);

  int panels() const { return ceil_div(layout_.outputs, kPanel); }
  size_t bytes() const { return panels() * layout_.panel_bytes; }
  // Copies rows of weights that lie `stride` bytes apart into `memory`, which must hold zeros.
  void pack(const uint8_t* weights, size_t stride, uint8_t* memory);

  // Writes row number `row` of a tile of so many.
  void prepare(const float* x, int row, int rows, float* tile) const;
  // Fills whole units of outputs of each row of `out`, from the factor's panel `first` on.
  void multiply(const float* tile, int rows, int first, int end, float* out, size_t stride) const;

 private:
  const MatmulKernel* kernel_;
  Layout layout_;  // of one tile's panels
  uint8_t* data_ = nullptr;
};

// Adds scale * B(A(x)) to a matrix's product.
struct LowRank {
  int rank;
  float scale;
  std::vector<Factor> a;  // by segment
  Factor b;
  size_t bytes;
};

class Adapter {
 public:
  struct Source {
    Matrix base;
    const uint8_t* a;  // [rank][the base's inputs]
    const uint8_t* b;  // [the base's outputs][rank]
    int rank;
    float scale;
  };

  Adapter(const Kernels& kernels, Format format, std::span<const Source> sources);

  // Null if the adapter leaves this matrix as it is.
  const LowRank* find(const Matrix& base) const;

  const Kernels& kernels;
  const MatmulKernel& kernel;

 private:
  struct Entry {
    Matrix base;  // is held, so that no other matrix gets its address
    LowRank update;
  };

  Buffer memory_;
  std::unordered_map<const uint8_t*, Entry> entries_;  // by the base's data
};

}  // namespace forerun
