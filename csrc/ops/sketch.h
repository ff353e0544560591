// A linear layer of which only the largest outputs are computed, as a drafter's LM head may be.
#pragma once

#include <memory>

#include "ops/ops.h"

namespace forerun {

// Views of the arrays of forerun.backends.sketch.Sketch, which says what they hold.
struct Sketch {
  std::span<const uint32_t> signs;
  std::span<const int8_t> coordinates;
  std::span<const float> scales;
  std::span<const float> vectors;
  int read_inputs;    // how many inputs' signs a row reads
  int exact_outputs;  // how many of its best estimates are replaced by products
  std::vector<std::shared_ptr<const void>> owners;
};

Value sketched_linear(Program& program, Value x, Linear layer, Sketch sketch, bool exact);

}  // namespace forerun
