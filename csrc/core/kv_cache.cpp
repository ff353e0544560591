#include "core/kv_cache.h"

#include <algorithm>
#include <cstring>

#include "core/check.h"

namespace forerun {
namespace {

constexpr int kSlabBlocks = 16;

template <class Element>
void copy_key(void* to, const void* from, int from_stride, int dim) {
  for (int d = 0; d < dim; ++d) {
    static_cast<Element*>(to)[d * kKeyTile] = static_cast<const Element*>(from)[d * from_stride];
  }
}

void copy_key(const KvLayout& layout, void* to, const void* from, int from_stride) {
  if (layout.type == KvType::f32) {
    copy_key<float>(to, from, from_stride, layout.padded_dim);
  } else {
    copy_key<uint16_t>(to, from, from_stride, layout.padded_dim);
  }
}

}  // namespace

KvLayout::KvLayout(KvType type, int layers, int heads, int head_dim, int block_size)
    : type(type), layers(layers), heads(heads), head_dim(head_dim), block_size(block_size) {
  for (int size : {layers, heads, head_dim, block_size}) {
    check(size >= 1 && size <= kLargestHead, "each size of a KV cache must be 1 to 1024");
  }
  padded_dim = round_up(head_dim, kKeyTile);
  element_bytes = type == KvType::f32 ? 4 : 2;
  slot_bytes = size_t{1} * padded_dim * element_bytes;
  page_bytes = slot_bytes * round_up(block_size, kKeyTile);
  block_bytes = page_bytes * 2 * heads * layers;
}

size_t KvLayout::bytes(int blocks) const {
  check(blocks >= 1 && blocks <= 1 << 28 && block_bytes <= (size_t{1} << 60) / blocks,
        "a KV cache needs 1 to 2^28 blocks");
  return block_bytes * round_up(blocks, kSlabBlocks);
}

HeadPages::HeadPages(const KvLayout& layout, uint8_t* first_page, const int32_t* block_table)
    : layout_(layout), first_page_(first_page), block_table_(block_table) {}

uint8_t* HeadPages::key_page(int index) const {
  const size_t block = block_table_[index / layout_.block_size];
  const size_t in_slab = block % kSlabBlocks;
  return first_page_ + (block - in_slab) * layout_.block_bytes + in_slab * layout_.page_bytes;
}

uint8_t* HeadPages::key_tile(int index) const {
  const int tile_start = index % layout_.block_size / kKeyTile * kKeyTile;
  return key_page(index) + tile_start * layout_.slot_bytes;
}

uint8_t* HeadPages::key(int index) const {
  return key_tile(index) + key_lane(index) * layout_.element_bytes;
}

uint8_t* HeadPages::value(int index) const {
  uint8_t* page = key_page(index) + kSlabBlocks * layout_.page_bytes;
  return page + index % layout_.block_size * layout_.slot_bytes;
}

int HeadPages::rest_of_tile(int index) const {
  return std::min(kKeyTile - key_lane(index), layout_.block_size - index % layout_.block_size);
}

void HeadPages::write(int index, const void* new_key, const void* new_value) const {
  copy_key(layout_, key(index), new_key, 1);
  std::memcpy(value(index), new_value, layout_.slot_bytes);
}

void HeadPages::copy(int from, int to) const {
  copy_key(layout_, key(to), key(from), kKeyTile);
  std::memcpy(value(to), value(from), layout_.slot_bytes);
}

HeadPages KvCache::pages(int layer, int head, const int32_t* block_table) const {
  const size_t head_bytes = 2 * kSlabBlocks * layout.page_bytes;
  return {layout, data + (layer * layout.heads + head) * head_bytes, block_table};
}

void KvCache::check_table(std::span<const int32_t> block_table, int length) const {
  check(static_cast<size_t>(length) <= block_table.size() * layout.block_size,
        "a block table is too short for its rows");
  for (int32_t block : block_table) {
    check(block >= 0 && block < blocks, "a block id lies outside the KV cache");
  }
}

void KvCache::gather(std::span<const int32_t> block_table, std::span<const int32_t> sources,
                     int start) const {
  check(start >= 0, "a path cannot start before index 0");
  int to = start;
  for (int32_t from : sources) {
    check(from >= to && from < INT32_MAX, "a path can only move towards its start");
    check_table(block_table, from + 1);
    for (int layer = 0; layer < layout.layers && from != to; ++layer) {
      for (int head = 0; head < layout.heads; ++head) {
        pages(layer, head, block_table.data()).copy(from, to);
      }
    }
    ++to;
  }
}

}  // namespace forerun
