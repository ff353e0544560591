// GGML's blocks, as GGUF files hold them, taken apart into the fields of core/formats.h.
#pragma once

#include "core/formats.h"

namespace forerun {

// One output's share of a block.
struct BlockFields {
  // The bits of its scale and offset, which are f16 or a byte. NVFP4 has a scale for each run.
  uint16_t scales[4];
  uint16_t offset;
  int8_t multipliers[kSuperblock / 16];
  int8_t offset_multipliers[kSuperblock / 16];
  uint8_t codes[kSuperblock];  // or indices into the format's table
  struct GridStep {
    uint16_t indices[kQuads];
    uint32_t signs;  // bit i is that of weight i, or of shift i
    uint8_t factors[2];
  } steps[kSuperblockSteps];
};

struct BlockType {
  int inputs;  // 0 for a format that is none of GGML's
  int bytes;
  void (*read)(const uint8_t* block, BlockFields& fields);
};

BlockType block_type_of(Format format);

}  // namespace forerun
