// Paged keys and values. Python allocates the memory and keeps the block tables.
//
// Memory is [slab][layer][head][keys | values][block in slab][page]. A slab is 16 blocks: blocks
// with low ids touch only the first slabs, and one head's consecutive blocks are contiguous.
// A page of keys is [tile][dim][16 slots], so that scores need no horizontal sum.
// A page of values is [slot][dim]. In int8, scales follow each tile of keys and each value.
// Latent attention's keys are its values too, and an indexer has none, so both keep keys alone.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "core/numbers.h"
#include "kernels/attention_kernel.h"

namespace forerun {

constexpr int kSlabBlocks = 16;

struct KvLayout {
  KvLayout(KvType type, int layers, int heads, int head_dim, int block_size,
           bool has_values = true);
  size_t bytes(int blocks) const;
  int parts() const { return has_values ? 2 : 1; }

  KvType type;
  int layers;
  int heads;
  int head_dim;
  int block_size;
  bool has_values;

  int padded_dim;     // a multiple of 16; the padding holds zeros
  size_t slot_bytes;  // one head's key, or value, for one token
  size_t page_bytes;
  size_t block_bytes;  // all layers and heads
};

// One head's pages in one sequence, addressed by index in that sequence.
class HeadPages {
 public:
  HeadPages(const KvLayout& layout, uint8_t* first_page, const int32_t* block_table);

  uint8_t* key_tile(int index) const;
  int key_lane(int index) const { return index % layout_.block_size % kKeyTile; }
  uint8_t* value(int index) const;
  // [16 slots][dim]
  uint8_t* values_of(uint8_t* key_tile) const {
    return key_tile + kSlabBlocks * layout_.page_bytes;
  }
  // Calls visit(key tile, index of its first lane, index after its last) for those of [first, end).
  template <class Visit>
  void each_tile(int first, int end, const Visit& visit) const {
    int block = first / layout_.block_size;
    int lane = first % layout_.block_size / kKeyTile * kKeyTile;  // within the block
    for (int index = block * layout_.block_size + lane; index < end && first < end;) {
      const int lanes = smaller(kKeyTile, layout_.block_size - lane);
      visit(key_page(block) + lane * layout_.slot_bytes, index, index + lanes);
      index += lanes;
      if ((lane += lanes) == layout_.block_size) {
        lane = 0;
        ++block;
      }
    }
  }

  // Each is of slot_bytes. Pages without values ignore the value.
  void write(int index, const void* key, const void* value) const;
  // Copies one key, or a tile's 16, out of the cache in the layout of values.
  void key_as_value(int index, uint8_t* to) const;
  void tile_as_values(const uint8_t* key_tile, uint8_t* to) const;
  void copy(int from, int to) const;

 private:
  // `block` counts in the sequence.
  uint8_t* key_page(int block) const {
    const size_t id = block_table_[block];
    const size_t in_slab = id % kSlabBlocks;
    return first_page_ + (id - in_slab) * layout_.block_bytes + in_slab * layout_.page_bytes;
  }

  const KvLayout& layout_;
  uint8_t* first_page_;
  const int32_t* block_table_;
};

struct KvCache {
  KvLayout layout;
  int blocks;
  uint8_t* data;
  std::shared_ptr<const void> data_owner = nullptr;

  HeadPages pages(int layer, int head, const int32_t* block_table) const;
  // Checks that the table has a block for each index in [first, end).
  void check_table(std::span<const int32_t> block_table, int first, int end) const;
  // Copies index sources[i] to start + i, in order: an accepted path becomes a chain.
  void gather(std::span<const int32_t> block_table, std::span<const int32_t> sources,
              int start) const;
};

}  // namespace forerun
