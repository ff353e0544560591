#include "core/kv_cache.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "core/check.h"

namespace forerun {
namespace {

// One lane of [dim][lanes] keys, which in int8 are followed by [lanes] scales.
struct KeySource {
  const void* keys;
  int lane;
  int lanes;
};

template <class Element>
void copy_key(void* tile, int lane, KeySource source, int dim) {
  auto* to = static_cast<Element*>(tile);
  const auto* from = static_cast<const Element*>(source.keys);
  for (int d = 0; d < dim; ++d) to[d * kKeyTile + lane] = from[d * source.lanes + source.lane];
  if constexpr (sizeof(Element) == 1) {
    const auto scale = load<float>(from + dim * source.lanes + source.lane * sizeof(float));
    store(to + dim * kKeyTile + lane * sizeof(float), scale);
  }
}

// Calls work with a number of the cache's type.
template <class Work>
void with_element(KvType type, const Work& work) {
  switch (type) {
    case KvType::f32:
      return work(float{});
    case KvType::f16:
      return work(uint16_t{});
    case KvType::int8:
      return work(int8_t{});
  }
}

void copy_key(const KvLayout& layout, void* tile, int lane, KeySource source) {
  with_element(layout.type, [&]<class Element>(Element) {
    copy_key<Element>(tile, lane, source, layout.padded_dim);
  });
}

// In int8, copies a lane's scale from after its tile to after its slot.
template <class Element>
void read_scale(const uint8_t* tile, int lane, int dim, uint8_t* slot) {
  if constexpr (sizeof(Element) == 1) {
    store(slot + dim, load<float>(tile + dim * kKeyTile + lane * sizeof(float)));
  }
}

template <class Element>
void read_key(const uint8_t* tile, int lane, int dim, uint8_t* slot) {
  for (int d = 0; d < dim; ++d) {
    store(slot + d * sizeof(Element),
          load<Element>(tile + (d * kKeyTile + lane) * sizeof(Element)));
  }
  read_scale<Element>(tile, lane, dim, slot);
}

// Takes the elements of a and b in turn, from kFirst on.
template <size_t kFirst, class Vector, size_t... kAt>
Vector interleave(Vector a, Vector b, std::index_sequence<kAt...>) {
  return Vector{(kAt % 2 ? b : a)[kFirst + kAt / 2]...};
}

// [dim][16] to [16][dim], in squares of 16-byte vectors, which every processor has. Interleaving a
// square's two halves log2(side) times transposes it.
template <class Element>
void transpose_tile(const uint8_t* tile, int dim, uint8_t* slots, size_t slot_bytes) {
  typedef Element Vector __attribute__((vector_size(16)));
  constexpr int kSide = sizeof(Vector) / sizeof(Element);
  constexpr int kRounds = std::countr_zero(unsigned{kSide});
  constexpr auto kAll = std::make_index_sequence<kSide>();
  for (int lane = 0; lane < kKeyTile; lane += kSide) {
    for (int d = 0; d < dim; d += kSide) {
      Vector rows[kSide];
      for (int i = 0; i < kSide; ++i) {
        rows[i] = load<Vector>(tile + ((d + i) * kKeyTile + lane) * sizeof(Element));
      }
#pragma GCC unroll 4
      for (int round = 0; round < kRounds; ++round) {
        Vector mixed[kSide];
        for (int i = 0; i < kSide / 2; ++i) {
          mixed[2 * i] = interleave<0>(rows[i], rows[i + kSide / 2], kAll);
          mixed[2 * i + 1] = interleave<kSide / 2>(rows[i], rows[i + kSide / 2], kAll);
        }
        for (int i = 0; i < kSide; ++i) rows[i] = mixed[i];
      }
      for (int i = 0; i < kSide; ++i) {
        store(slots + (lane + i) * slot_bytes + d * sizeof(Element), rows[i]);
      }
    }
  }
  for (int lane = 0; lane < kKeyTile; ++lane) {
    read_scale<Element>(tile, lane, dim, slots + lane * slot_bytes);
  }
}

}  // namespace

KvLayout::KvLayout(KvType type, int layers, int heads, int head_dim, int block_size,
                   bool has_values)
    : type(type),
      layers(layers),
      heads(heads),
      head_dim(head_dim),
      block_size(block_size),
      has_values(has_values) {
  for (int size : {layers, heads, head_dim, block_size}) {
    check(size >= 1 && size <= kLargestHead, "each size of a KV cache must be 1 to 1024");
  }
  padded_dim = round_up(head_dim, kKeyTile);
  slot_bytes = type == KvType::int8 ? padded_dim + sizeof(float)
                                    : padded_dim * (type == KvType::f32 ? 4 : 2);
  page_bytes = slot_bytes * round_up(block_size, kKeyTile);
  block_bytes = page_bytes * parts() * heads * layers;
}

size_t KvLayout::bytes(int blocks) const {
  check(blocks >= 1 && blocks <= 1 << 28 && block_bytes <= (size_t{1} << 60) / blocks,
        "a KV cache needs 1 to 2^28 blocks");
  return block_bytes * round_up(blocks, kSlabBlocks);
}

HeadPages::HeadPages(const KvLayout& layout, uint8_t* first_page, const int32_t* block_table)
    : layout_(layout), first_page_(first_page), block_table_(block_table) {}

uint8_t* HeadPages::key_tile(int index) const {
  const int tile_start = index % layout_.block_size / kKeyTile * kKeyTile;
  return key_page(index / layout_.block_size) + tile_start * layout_.slot_bytes;
}

uint8_t* HeadPages::value(int index) const {
  return values_of(key_tile(index)) + key_lane(index) * layout_.slot_bytes;
}

void HeadPages::write(int index, const void* new_key, const void* new_value) const {
  copy_key(layout_, key_tile(index), key_lane(index), {new_key, 0, 1});
  if (layout_.has_values) std::memcpy(value(index), new_value, layout_.slot_bytes);
}

void HeadPages::key_as_value(int index, uint8_t* to) const {
  with_element(layout_.type, [&]<class Element>(Element) {
    read_key<Element>(key_tile(index), key_lane(index), layout_.padded_dim, to);
  });
}

void HeadPages::tile_as_values(const uint8_t* key_tile, uint8_t* to) const {
  with_element(layout_.type, [&]<class Element>(Element) {
    transpose_tile<Element>(key_tile, layout_.padded_dim, to, layout_.slot_bytes);
  });
}

void HeadPages::copy(int from, int to) const {
  copy_key(layout_, key_tile(to), key_lane(to), {key_tile(from), key_lane(from), kKeyTile});
  if (layout_.has_values) std::memmove(value(to), value(from), layout_.slot_bytes);
}

HeadPages KvCache::pages(int layer, int head, const int32_t* block_table) const {
  const size_t head_bytes = layout.parts() * kSlabBlocks * layout.page_bytes;
  return {layout, data + (layer * layout.heads + head) * head_bytes, block_table};
}

void KvCache::check_table(std::span<const int32_t> block_table, int first, int end) const {
  check(static_cast<size_t>(end) <= block_table.size() * layout.block_size,
        "a block table is too short for its rows");
  for (int at = first / layout.block_size; at <= (end - 1) / layout.block_size; ++at) {
    check(block_table[at] >= 0 && block_table[at] < blocks, "a block id lies outside the KV cache");
  }
}

void KvCache::gather(std::span<const int32_t> block_table, std::span<const int32_t> sources,
                     int start) const {
  check(start >= 0, "a path cannot start before index 0");
  int to = start;
  int length = 0;
  for (int32_t from : sources) {
    check(from >= to && from < INT32_MAX, "a path can only move towards its start");
    length = std::max(length, from + 1);
    ++to;
  }
  if (length > 0) check_table(block_table, start, length);

  to = start;
  for (int32_t from : sources) {
    for (int layer = 0; layer < layout.layers && from != to; ++layer) {
      for (int head = 0; head < layout.heads; ++head) {
        pages(layer, head, block_table.data()).copy(from, to);
      }
    }
    ++to;
  }
}

}  // namespace forerun
