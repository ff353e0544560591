// Weights that are unpacked to int8 a chunk at a time, before the matrix kernel reads them.
//
// Most formats are unpacked in registers, by every tile of rows anew. That would be too slow for
// one whose codes must be looked up, so all the tiles share a chunk.
#pragma once

#include <algorithm>

#include "kernels/matmul_kernel.h"

namespace forerun {

// Calls work with each chunk of the panel and, if `panels` is 2, of its partner in the other half.
template <class Work>
void for_each_chunk(const MatmulKernel& kernel, const Matrix& matrix, int panel, int panels,
                    const Work& work) {
  constexpr int kInputs = 2 * kSuperblock;  // a chunk stays in the first-level cache
  // Each output has a byte a weight, and at most 8 bytes of header for 16 of them.
  alignas(kCacheLine) uint8_t memory[kOutputUnit * kInputs * 3 / 2 + 32 * kCacheLine];
  const Layout& layout = matrix.layout;
  const int run = std::min(layout.group, coding_of(layout.format).run);
  const Layout wide(Format::int8, kOutputUnit, kInputs, run, true, layout.has_offsets, false, false,
                    true);
  Chunk chunk{wide, memory, 0, 0};
  for (; chunk.first_input < layout.padded_inputs; chunk.first_input += kInputs) {
    chunk.inputs = std::min(kInputs, layout.padded_inputs - chunk.first_input);
    for (int i = 0; i < panels; ++i) kernel.widen(matrix, panel + i * layout.panels / 2, chunk, i);
    work(&chunk);
  }
}

// Calls work with what each of a panel's tiles needs as its `chunk`.
template <class Work>
void for_each_tile_chunk(const MatmulKernel& kernel, const Matrix& matrix, int panel,
                         const Work& work) {
  if (!kernel.widen || matrix.layout.format == Format::int8) return work(nullptr);
  for_each_chunk(kernel, matrix, panel, kernel.panels, work);
}

}  // namespace forerun
