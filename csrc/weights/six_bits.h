// Writes and reads single rows of an int6 matrix; see core/matrix.h.
#pragma once

#include "core/matrix.h"

namespace forerun {

// Into zeroed memory, from [outputs][inputs] codes and [outputs][runs] scales. Returns whether each
// group's scales could be written exactly, as multiples of one number.
bool pack_six_bit_row(const Matrix& matrix, int output, const uint8_t* codes, const float* scales);

void unpack_six_bit_row(const Matrix& matrix, int output, float* out);

}  // namespace forerun
