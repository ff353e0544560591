// What the host knows of the matrix kernel.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/matrix.h"

namespace forerun {

// Some inputs of one panel, or of a tile's two, unpacked to int8 with f32 scales, in one stream.
struct Chunk {
  Layout layout;
  uint8_t* data;
  int first_input;
  int inputs;  // a multiple of 32
};

// One tile of a matrix product: a few rows against one panel, or against one in each half of the
// matrix, so that each of them goes on in unbroken streams.
struct TileTask {
  const Matrix* matrix;
  int panel;
  int rows;
  const void* prepared;  // the tile's rows, from MatmulKernel::prepare
  const float* bias;     // for all outputs, or null
  float* out;            // the tile's first row
  size_t out_stride;
  size_t prefetch_start;  // bytes past the panel's start, in each stream
  int prefetch_divisor;   // prefetches advance this many times slower than the reads
  // Unless null, the tile takes only these weights, and goes on from the earlier ones' `out`.
  const Chunk* chunk = nullptr;
};

constexpr int kMostTileRows = 16;

struct MatmulKernel {
  int most_rows;
  int panels;        // a tile
  int step;          // inputs a record
  int record_bytes;  // prepared rows are [padded_inputs / step][rows in the tile] records
  // Converts one row [inputs], zero-filled to padded_inputs, to records `stride` apart.
  void (*prepare)(const float* row, const Matrix& matrix, void* records, int stride);
  // Set in the int8 kernels, which also serve the formats that have none of their own. It fills
  // the chunk's panel `to` from one of the matrix.
  void (*widen)(const Matrix& matrix, int panel, const Chunk& chunk, int to);
  void (*tile[kMostTileRows])(const TileTask&);  // by row count - 1
};

// With `exact`, activations stay in fp32; otherwise they take the fastest type.
using ChooseMatmul = const MatmulKernel&(const Layout& layout, bool exact);

}  // namespace forerun
