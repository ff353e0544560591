// The two products of attention. Each key and value is read once for all the queries of a tile:
// the heads of a group, and the rows of a draft.
#pragma once

#include <type_traits>

#include "kernels/generic/vectors.h"

namespace forerun {
namespace {

// Element is float or uint16_t (f16). kSums is how many accumulators fit the registers.
template <class Element, int kSums>
class Attention {
 public:
  static constexpr AttentionKernel kernel() { return {narrow, score, mix}; }

 private:
  static constexpr int kTileVectors = kKeyTile / kLanes;
  static constexpr int kMostQueries = smaller(6, kSums / kTileVectors);

  // How many runs of 16 (keys, or dimensions) go beside this many queries: 4, 2 or 1.
  static constexpr int runs_beside(int queries) {
    const int fitting = kSums / (queries * kTileVectors);
    return fitting >= 4 ? 4 : fitting >= 2 ? 2 : 1;
  }

  static FORERUN_INLINE Floats read(const void* base, int index) {
    const Element* from = static_cast<const Element*>(base) + index;
    return std::is_same_v<Element, float> ? load<Floats>(from) : load_halves(from);
  }

  static void narrow(const float* from, void* to, int count) {
    for (int i = 0; i < count; i += kLanes) {
      const Floats values = load<Floats>(from + i);
      if constexpr (std::is_same_v<Element, float>) {
        store(static_cast<Element*>(to) + i, values);
      } else {
        store_halves(static_cast<Element*>(to) + i, clamp(values, -kLargestHalf, kLargestHalf));
      }
    }
  }

  // `upcoming` are the tiles to prefetch meanwhile, when kCold.
  template <int kQueries, int kTiles, bool kCold>
  static FORERUN_INLINE void score_tiles(const float* queries, int dim, const KeyTile* tiles,
                                         const KeyTile* upcoming, float* scores, int stride) {
    constexpr int kColumns = kTiles * kTileVectors;
    constexpr int kLineDims = kCacheLine / (kKeyTile * sizeof(Element));
    Floats sums[kQueries][kColumns] = {};
    for (int first = 0; first < dim; first += kLineDims) {
      FORERUN_UNROLL
      for (int tile = 0; tile < kTiles && kCold; ++tile) {
        __builtin_prefetch(static_cast<const Element*>(upcoming[tile].keys) + first * kKeyTile);
        __builtin_prefetch(static_cast<const Element*>(tiles[tile].values) + first * kKeyTile);
      }
      FORERUN_UNROLL
      for (int step = 0; step < kLineDims; ++step) {
        const int d = first + step;
        FORERUN_UNROLL
        for (int column = 0; column < kColumns; ++column) {
          const int lane = column % kTileVectors * kLanes;
          const Floats keys = read(tiles[column / kTileVectors].keys, d * kKeyTile + lane);
          FORERUN_UNROLL
          for (int query = 0; query < kQueries; ++query) {
            Floats& sum = sums[query][column];
            sum = multiply_add(keys, splat(queries[query * dim + d]), sum);
          }
        }
      }
    }
    FORERUN_UNROLL
    for (int column = 0; column < kColumns; ++column) {
      float* to = scores + tiles[column / kTileVectors].column + column % kTileVectors * kLanes;
      FORERUN_UNROLL
      for (int query = 0; query < kQueries; ++query)
        store(to + query * stride, sums[query][column]);
    }
  }

  template <int kQueries, bool kCold>
  static void score_queries(const float* queries, int dim, const KeyTile* tiles, int tile_count,
                            float* scores, int stride) {
    constexpr int kTiles = runs_beside(kQueries);
    int tile = 0;
    for (; tile + kTiles <= tile_count; tile += kTiles) {
      const KeyTile* upcoming = tiles + smaller(tile + kTiles, tile_count - kTiles);
      score_tiles<kQueries, kTiles, kCold>(queries, dim, tiles + tile, upcoming, scores, stride);
    }
    for (; tile < tile_count; ++tile) {
      score_tiles<kQueries, 1, kCold>(queries, dim, tiles + tile, tiles + tile, scores, stride);
    }
  }

  template <int kQueries, int kRuns>
  static FORERUN_INLINE void mix_dims(const float* weights, int stride, int dim, int first_dim,
                                      const void* const* values, int key_count, float* out) {
    constexpr int kColumns = kRuns * kTileVectors;
    Floats sums[kQueries][kColumns];
    FORERUN_UNROLL
    for (int query = 0; query < kQueries; ++query) {
      FORERUN_UNROLL
      for (int column = 0; column < kColumns; ++column) {
        sums[query][column] = load<Floats>(out + query * dim + first_dim + column * kLanes);
      }
    }
    for (int key = 0; key < key_count; ++key) {
      FORERUN_UNROLL
      for (int column = 0; column < kColumns; ++column) {
        const Floats value = read(values[key], first_dim + column * kLanes);
        FORERUN_UNROLL
        for (int query = 0; query < kQueries; ++query) {
          Floats& sum = sums[query][column];
          sum = multiply_add(value, splat(weights[query * stride + key]), sum);
        }
      }
    }
    FORERUN_UNROLL
    for (int query = 0; query < kQueries; ++query) {
      FORERUN_UNROLL
      for (int column = 0; column < kColumns; ++column) {
        store(out + query * dim + first_dim + column * kLanes, sums[query][column]);
      }
    }
  }

  template <int kQueries>
  static void mix_queries(const float* weights, int stride, int dim, const void* const* values,
                          int key_count, float* sums) {
    constexpr int kRuns = runs_beside(kQueries);
    int d = 0;
    for (; d + kRuns * kKeyTile <= dim; d += kRuns * kKeyTile) {
      mix_dims<kQueries, kRuns>(weights, stride, dim, d, values, key_count, sums);
    }
    for (; d < dim; d += kKeyTile) {
      mix_dims<kQueries, 1>(weights, stride, dim, d, values, key_count, sums);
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
                  const void* const* values, int key_count, float* sums) {
    each_query_tile(0, query_count, [&](int first, auto size) {
      mix_queries<size()>(weights + first * stride, stride, dim, values, key_count,
                          sums + first * dim);
    });
  }
};

}  // namespace
}  // namespace forerun
