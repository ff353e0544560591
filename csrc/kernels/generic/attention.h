// The two products of attention. Each key and value is read once for all the queries of a tile:
// the heads of a group, and the rows of a draft.
#pragma once

#include <type_traits>

#include "kernels/generic/vectors.h"
#include "kernels/kernels.h"

namespace forerun {
namespace {

// Element is float, uint16_t (f16) or int8_t. kSums is how many accumulators fit the registers.
template <class Element, int kSums>
class Attention {
 public:
  static constexpr AttentionKernel kernel() { return {narrow, score, mix}; }

 private:
  static constexpr bool kScaled = std::is_same_v<Element, int8_t>;
  static constexpr int kTileVectors = kKeyTile / kLanes;
  static constexpr int kLineRuns = kCacheLine / (kKeyTile * sizeof(Element));  // runs of 16
  static constexpr int kMostQueries = smaller(6, kSums / kTileVectors);

  // How many runs of 16 (keys, or dimensions) go beside this many queries: 4, 2 or 1.
  static constexpr int runs_beside(int queries) {
    const int fitting = kSums / (queries * kTileVectors);
    return fitting >= 4 ? 4 : fitting >= 2 ? 2 : 1;
  }

  static FORERUN_INLINE Floats read(const void* base, ptrdiff_t index) {
    const Element* from = static_cast<const Element*>(base) + index;
    if constexpr (kScaled) return to_floats(load_bytes(from));
    return std::is_same_v<Element, float> ? load<Floats>(from) : load_halves(from);
  }

  static void narrow_to_bytes(const float* from, int8_t* to, int count) {
    constexpr float kLimit = 127;
    Floats magnitudes{};
    for (int i = 0; i < count; i += kLanes)
      magnitudes = max(abs(load<Floats>(from + i)), magnitudes);
    const float largest = max_lanes(magnitudes);
    const float inverse = largest > 1e-30f ? kLimit / largest : 0.f;
    for (int i = 0; i < count; i += kLanes) {
      store_bytes(to + i, to_ints(round(clamp(load<Floats>(from + i) * inverse, -kLimit, kLimit))));
    }
    store(to + count, largest / kLimit);
  }

  static void narrow(const float* from, void* to, int count) {
    if constexpr (kScaled) return narrow_to_bytes(from, static_cast<int8_t*>(to), count);
    for (int i = 0; i < count; i += kLanes) {
      const Floats values = load<Floats>(from + i);
      if constexpr (std::is_same_v<Element, float>) {
        store(static_cast<Element*>(to) + i, values);
      } else {
        store_halves(static_cast<Element*>(to) + i, clamp(values, -kLargestHalf, kLargestHalf));
      }
    }
  }

  // sums[query][column] += vector(column) * scalar(query), holding the shorter side in registers.
  template <int kQueries, int kColumns, class Vector, class Scalar>
  static FORERUN_INLINE void add_outer(Floats (&sums)[kQueries][kColumns], const Vector& vector,
                                       const Scalar& scalar) {
    constexpr bool kByQuery = kQueries > kColumns;
    FORERUN_UNROLL
    for (int outer = 0; outer < (kByQuery ? kQueries : kColumns); ++outer) {
      FORERUN_UNROLL
      for (int inner = 0; inner < (kByQuery ? kColumns : kQueries); ++inner) {
        const int query = kByQuery ? outer : inner;
        const int column = kByQuery ? inner : outer;
        sums[query][column] = multiply_add(vector(column), scalar(query), sums[query][column]);
      }
    }
  }

  // Only the first queries to meet some keys find them cold, and so prefetch.
  template <int kQueries, int kTiles, bool kCold>
  static FORERUN_INLINE void score_tiles(const float* queries, int dim, const KeyTile* tiles,
                                         float* scores, int stride) {
    constexpr int kColumns = kTiles * kTileVectors;
    Floats sums[kQueries][kColumns] = {};
    FORERUN_NO_UNROLL
    for (ptrdiff_t d = 0; d < dim; ++d) {
      if (kCold && d % kLineRuns == 0) {
        FORERUN_UNROLL
        for (int tile = 0; tile < kTiles; ++tile) {
          prefetch(static_cast<const Element*>(tiles[tile].upcoming) + d * kKeyTile);
        }
      }
      auto keys = [&](int column) {
        const void* tile = tiles[column / kTileVectors].keys;
        return read(tile, d * kKeyTile + column % kTileVectors * kLanes);
      };
      add_outer(sums, keys, [&](ptrdiff_t query) { return splat(queries[query * dim + d]); });
    }
    FORERUN_UNROLL
    for (int column = 0; column < kColumns; ++column) {
      const KeyTile& tile = tiles[column / kTileVectors];
      const int lane = column % kTileVectors * kLanes;
      const auto* scales = static_cast<const Element*>(tile.keys) + dim * kKeyTile;
      FORERUN_UNROLL
      for (int query = 0; query < kQueries; ++query) {
        Floats sum = sums[query][column];
        if constexpr (kScaled) sum *= load<Floats>(scales + lane * sizeof(float));
        store(scores + query * stride + tile.column + lane, sum);
      }
    }
  }

  template <int kQueries, bool kCold>
  static void score_queries(const float* queries, int dim, const KeyTile* tiles, int tile_count,
                            float* scores, int stride) {
    constexpr int kTiles = runs_beside(kQueries);
    int tile = 0;
    for (; tile + kTiles <= tile_count; tile += kTiles) {
      score_tiles<kQueries, kTiles, kCold>(queries, dim, tiles + tile, scores, stride);
    }
    for (; tile < tile_count; ++tile) {
      score_tiles<kQueries, 1, kCold>(queries, dim, tiles + tile, scores, stride);
    }
  }

  template <int kQueries, int kRuns, bool kCold>
  static FORERUN_INLINE void mix_dims(const float* weights, int stride, int dim, int first_dim,
                                      const void* const* values, const void* const* upcoming,
                                      int key_count, float* out) {
    constexpr int kColumns = kRuns * kTileVectors;
    Floats sums[kQueries][kColumns];
    FORERUN_UNROLL
    for (int query = 0; query < kQueries; ++query) {
      FORERUN_UNROLL
      for (int column = 0; column < kColumns; ++column) {
        sums[query][column] = load<Floats>(out + query * dim + first_dim + column * kLanes);
      }
    }
    FORERUN_NO_UNROLL
    for (ptrdiff_t key = 0; key < key_count; ++key) {
      FORERUN_UNROLL
      for (int run = 0; run < kRuns && kCold; run += kLineRuns) {
        prefetch(static_cast<const Element*>(upcoming[key]) + first_dim + run * kKeyTile);
      }
      auto value = [&](int column) { return read(values[key], first_dim + column * kLanes); };
      add_outer(sums, value, [&](ptrdiff_t query) {
        const Floats weight = splat(weights[query * stride + key]);
        const Element* scale = static_cast<const Element*>(values[key]) + dim;
        return kScaled ? weight * load<float>(scale) : weight;
      });
    }
    FORERUN_UNROLL
    for (int query = 0; query < kQueries; ++query) {
      FORERUN_UNROLL
      for (int column = 0; column < kColumns; ++column) {
        store(out + query * dim + first_dim + column * kLanes, sums[query][column]);
      }
    }
  }

  // Keys go in stretches whose values stay in the nearest cache while each run of dimensions
  // takes its turn.
  template <int kQueries, bool kCold>
  static void mix_queries(const float* weights, int stride, int dim, const void* const* values,
                          const void* const* upcoming, int key_count, float* sums) {
    constexpr int kRuns = runs_beside(kQueries);
    constexpr int kStretch = 64;
    for (int first = 0; first < key_count; first += kStretch) {
      const int count = smaller(kStretch, key_count - first);
      const void* const* ahead = kCold ? upcoming + first : nullptr;
      int d = 0;
      for (; d + kRuns * kKeyTile <= dim; d += kRuns * kKeyTile) {
        mix_dims<kQueries, kRuns, kCold>(weights + first, stride, dim, d, values + first, ahead,
                                         count, sums);
      }
      for (; d < dim; d += kKeyTile) {
        mix_dims<kQueries, 1, kCold>(weights + first, stride, dim, d, values + first, ahead, count,
                                     sums);
      }
    }
  }

  // Calls work(first query, count as a compile-time constant) for tiles that cover the queries.
  template <int kQueries = kMostQueries, class Work>
  static FORERUN_INLINE void each_query_tile(int first, int count, const Work& work) {
    for (; count - first >= kQueries; first += kQueries) {
      work(first, std::integral_constant<int, kQueries>());
    }
    if constexpr (kQueries > 1) each_query_tile<kQueries - 1>(first, count, work);
  }

  static void score(const float* queries, int query_count, int dim, const KeyTile* tiles,
                    int tile_count, float* scores, int stride) {
    each_query_tile(0, query_count, [&](int first, auto size) {
      auto* kernel = first == 0 ? score_queries<size(), true> : score_queries<size(), false>;
      kernel(queries + first * dim, dim, tiles, tile_count, scores + first * stride, stride);
    });
  }

  static void mix(const float* weights, int stride, int query_count, int dim,
                  const void* const* values, const void* const* upcoming, int key_count,
                  float* sums) {
    each_query_tile(0, query_count, [&](int first, auto size) {
      auto* kernel =
          first == 0 && upcoming ? mix_queries<size(), true> : mix_queries<size(), false>;
      kernel(weights + first * stride, stride, dim, values, upcoming, key_count,
             sums + first * dim);
    });
  }
};

}  // namespace
}  // namespace forerun
