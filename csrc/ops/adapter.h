// A LoRA adapter's weights: for some of a model's matrices, two thin factors.
//
// A factor is panels of [inputs][16 outputs] in f16 or f32, one after another. That is how keys lie
// in the KV cache, so attention's kernel for scores multiplies them. The matrix kernel would pad
// rank 16 to 32, and costs more for each call than a panel of B does.
#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "core/buffer.h"
#include "kernels/kernels.h"

namespace forerun {

constexpr int kLargestRank = kLargestHead;
// A's inputs are summed in segments of this many, so that several threads can share one product.
constexpr int kRankSegment = kLargestHead;

class Factor {
 public:
  static constexpr int kMostPanels = 16;  // of one call of `multiply`

  Factor(const Kernels& kernels, Format format, int outputs, int inputs);

  int inputs() const { return inputs_; }
  int panels() const { return ceil_div(outputs_, kPanel); }
  size_t bytes() const { return panels() * panel_bytes_; }
  const uint8_t* panel(int index) const { return data_ + index * panel_bytes_; }
  // Copies rows of weights that lie `stride` bytes apart into `memory`, which must hold zeros.
  void pack(const uint8_t* weights, size_t stride, uint8_t* memory);

  // Starts to fetch these panels, up to so many bytes.
  void fetch(int first, int end, size_t most_bytes) const;
  // Gives each row of `out` the outputs of these panels. The rows of x lie kQueryStride apart.
  // Meanwhile, as many bytes as are read are prefetched from `upcoming`.
  void multiply(const float* x, int rows, int first, int end, float* out, int stride,
                const uint8_t* upcoming) const;

 private:
  const AttentionKernel* kernel_;
  uint8_t* data_ = nullptr;
  size_t panel_bytes_;
  int outputs_;
  int inputs_;
  bool to_first_level_ = prefers_first_level();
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

 private:
  struct Entry {
    Matrix base;  // is held, so that no other matrix gets its address
    LowRank update;
  };

  Buffer memory_;
  std::unordered_map<const uint8_t*, Entry> entries_;  // by the base's data
};

}  // namespace forerun
