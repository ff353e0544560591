// Into and out of the packed layout of core/matrix.h.
#pragma once

#include <span>

#include "core/device.h"
#include "core/matrix.h"

namespace forerun {

// Packs [outputs, inputs] weights stored as `source_format` (f32, f16 or bf16). The matrix's own
// format is one of those, int4_k, or int8 or int4 with groups of 32.
// A balanced matrix takes its inputs' factors from `guide`, if that is given and has them.
void pack_floats(Device& device, const Matrix& matrix, const void* source, Format source_format,
                 const Matrix* guide);

// Packs int8, int4 or fp8 weights, keeping their values: codes [outputs, inputs] with scales and,
// if the layout has them, offsets, each [outputs, groups].
void pack_codes(Device& device, const Matrix& matrix, const uint8_t* codes, const float* scales,
                const float* offsets);

// Packs GGML's blocks [outputs, blocks], keeping their values. The layout says whether there are
// factors [outputs], and the format whether there is a grid [entries, values].
void pack_blocks(Device& device, const Matrix& matrix, const uint8_t* blocks, const float* factors,
                 std::span<const int8_t> grid);

// One output's weights [inputs] as floats.
void unpack_row(const Kernels& kernels, const Matrix& matrix, int output, float* out);

}  // namespace forerun
