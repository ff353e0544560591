// Into and out of the packed layout of core/matrix.h.
#pragma once

#include "core/device.h"
#include "core/matrix.h"

namespace forerun {

// Packs [outputs, inputs] weights stored as `source_format` (f32, f16 or bf16). The matrix's own
// format is the same one, another float format, or an integer one with groups of 32.
// A balanced matrix takes its inputs' factors from `guide`, if that is given and has them.
void pack_floats(Device& device, const Matrix& matrix, const void* source, Format source_format,
                 const Matrix* guide);

// Packs weights that are already quantized, keeping their values: unsigned codes
// [outputs, inputs] with scales and, if the layout has them, offsets, each [outputs, groups].
// In int6 there is a scale for each run of 16 inputs.
void pack_codes(Device& device, const Matrix& matrix, const uint8_t* codes, const float* scales,
                const float* offsets);

// One output's weights [inputs] as floats.
void unpack_row(const Matrix& matrix, int output, float* out);

}  // namespace forerun
