// The two products of attention, and the softmax between them. Each key and value is read once for
// all the queries of a tile: the heads of a group, and the rows of a draft.
#pragma once

#include <type_traits>
#include <utility>

#include "core/prefetch.h"
#include "kernels/attention_kernel.h"
#include "kernels/generic/vectors.h"

namespace forerun {
namespace {

// 2^x within 2 units in the last place, for x up to 0. Exactly 1 at 0, and 0 for -inf and NaN.
FORERUN_INLINE Floats exp2_below_zero(Floats x) {
  // A minimax fit of 2^x on [-0.5, 0.5], with a relative error of 9e-8.
  constexpr float kSeries[] = {0.00967151305f, 0.0555073375f, 0.240222421f, 0.693146978f, 1.f};
  const Floats bounded = max(x, splat(-127.f));
  const Floats shifted = bounded + (kRounder + 127);
  const Floats rest = bounded - (shifted - (kRounder + 127));
  Floats series = splat(0.00132647273f);
  FORERUN_UNROLL
  for (float coefficient : kSeries) series = multiply_add(series, rest, splat(coefficient));
  return series * Floats(Words(shifted) << 23);
}

template <int... kLane>
FORERUN_INLINE Floats lane_numbers(std::integer_sequence<int, kLane...>) {
  return Floats{kLane...};
}

// All the peaks are found first, so that no exponential waits for one.
void weigh_scores(float* scores, int query_count, int count, float* peaks, float* totals) {
  const int last = (count - 1) / kLanes * kLanes;
  const Floats lanes = lane_numbers(std::make_integer_sequence<int, kLanes>());
  const Floats least = splat(-kInfinity);
  for (int query = 0; query < query_count; ++query) {
    float* own = scores + query * kScoreStride;
    const Floats tail = lanes < static_cast<float>(count - last) ? load<Floats>(own + last) : least;
    store(own + last, tail);
    Floats most[2] = {max(tail, least), least};
    int i = 0;
    for (; i + kLanes < last; i += 2 * kLanes) {
      most[0] = max(load<Floats>(own + i), most[0]);
      most[1] = max(load<Floats>(own + i + kLanes), most[1]);
    }
    peaks[query] = max_lanes(max(max(load<Floats>(own + i), most[0]), most[1]));
  }
  for (int query = 0; query < query_count; ++query) {
    float* own = scores + query * kScoreStride;
    const Floats peak = splat(peaks[query]);
    Floats total{};
    for (int i = 0; i <= last; i += kLanes) {
      const Floats weights = exp2_below_zero(load<Floats>(own + i) - peak);
      store(own + i, weights);
      total += weights;
    }
    totals[query] = sum_lanes(total);
  }
}

void merge_partials(const Partial& given, const Partial& given_next) {
  const Partial all = given;  // copies, which the stores cannot be taken to change
  const Partial next = given_next;
  for (int first = 0; first < all.queries; first += kLanes) {
    const Floats earlier_peaks = load<Floats>(all.peaks + first);
    const Floats later_peaks = load<Floats>(next.peaks + first);
    const Floats peaks = max(earlier_peaks, later_peaks);
    float own[kLanes];
    float other[kLanes];
    store(own, exp2_below_zero(earlier_peaks - peaks));
    store(other, exp2_below_zero(later_peaks - peaks));
    store(all.peaks + first, peaks);
    store(all.totals + first,
          multiply_add(load<Floats>(all.totals + first), load<Floats>(own),
                       load<Floats>(next.totals + first) * load<Floats>(other)));
    for (int query = first; query < smaller(all.queries, first + kLanes); ++query) {
      if (next.peaks[query] == -kInfinity) continue;
      for (int i = query * all.dim; i < (query + 1) * all.dim; i += kLanes) {
        store(all.sums + i, multiply_add(load<Floats>(all.sums + i), splat(own[query - first]),
                                         load<Floats>(next.sums + i) * other[query - first]));
      }
    }
  }
}

// Element is float, uint16_t (f16) or int8_t. kSums is how many accumulators fit the registers.
template <class Element, int kSums>
class Attention {
 public:
  static constexpr AttentionKernel kernel() {
    return {narrow, score, weigh_scores, mix, merge_partials};
  }

 private:
  static constexpr bool kScaled = std::is_same_v<Element, int8_t>;
  static constexpr int kTileVectors = kKeyTile / kLanes;
  // A draft of a dozen rows then passes over the keys once, at the pace of memory.
  static constexpr int kMostQueries = kSums / (kTileVectors > 2 ? kTileVectors : 2);

  // One of several tiles of queries. Each prefetches its part of the upcoming keys or values, so
  // that memory is busy from the first to the last.
  struct Turn {
    int index;
    int count;
    bool to_first_level;
  };

  static constexpr int slot_bytes(int dim) {
    return dim * static_cast<int>(sizeof(Element)) + (kScaled ? sizeof(float) : 0);
  }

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

  template <int kQueries, int kTiles>
  static FORERUN_INLINE void score_tiles(const float* queries, int dim, const KvTile* tiles,
                                         float* scores, int stride, ptrdiff_t ahead,
                                         ptrdiff_t advance, bool to_first_level) {
    constexpr int kColumns = kTiles * kTileVectors;
    Floats sums[kQueries][kColumns] = {};
    FORERUN_NO_UNROLL
    for (ptrdiff_t d = 0; d < dim; ++d, ahead += advance) {
      FORERUN_UNROLL
      for (int tile = 0; tile < kTiles; ++tile) {
        prefetch_stream(static_cast<const uint8_t*>(tiles[tile].upcoming) + ahead, to_first_level);
      }
      auto keys = [&](int column) {
        const void* tile = tiles[column / kTileVectors].data;
        return read(tile, d * kKeyTile + column % kTileVectors * kLanes);
      };
      add_outer(sums, keys, [&](int query) { return splat(queries[query * kQueryStride + d]); });
    }
    FORERUN_UNROLL
    for (int column = 0; column < kColumns; ++column) {
      const KvTile tile = tiles[column / kTileVectors];
      const int lane = column % kTileVectors * kLanes;
      const auto* scales = static_cast<const Element*>(tile.data) + dim * kKeyTile;
      float* to = scores + tile.column + lane;
      FORERUN_UNROLL
      for (int query = 0; query < kQueries; ++query, to += stride) {
        Floats sum = sums[query][column];
        if constexpr (kScaled) sum *= load<Floats>(scales + lane * sizeof(float));
        store(to, sum);
      }
    }
  }

  template <int kQueries>
  [[gnu::noinline]] static void score_queries(const float* queries, int dim, const KvTile* tiles,
                                              int tile_count, float* scores, int stride,
                                              Turn turn) {
    constexpr int kTiles = runs_beside(kQueries);
    const int advance = ceil_div(kKeyTile * slot_bytes(dim), dim * turn.count);
    const int ahead = advance * dim * turn.index;
    int tile = 0;
    for (; tile + kTiles <= tile_count; tile += kTiles) {
      score_tiles<kQueries, kTiles>(queries, dim, tiles + tile, scores, stride, ahead, advance,
                                    turn.to_first_level);
    }
    for (; kTiles > 1 && tile < tile_count; ++tile) {
      score_tiles<kQueries, 1>(queries, dim, tiles + tile, scores, stride, ahead, advance,
                               turn.to_first_level);
    }
  }

  struct Values {
    const KvTile* tiles;
    int tile_count;
    int first;
    int end;
    int dim;
  };

  template <int kQueries, int kRuns>
  static FORERUN_INLINE void mix_dims(const float* weights, const Values values, int first_dim,
                                      float* out, Turn turn) {
    constexpr int kColumns = kRuns * kTileVectors;
    constexpr int kBytes = kRuns * kKeyTile * sizeof(Element);
    const int dim = values.dim;
    const ptrdiff_t slot = slot_bytes(dim);
    const int tile_bytes = kKeyTile * slot_bytes(dim);
    const ptrdiff_t start =
        int64_t{tile_bytes} * (turn.index * dim + first_dim) / (turn.count * dim);
    const ptrdiff_t advance = ceil_div(tile_bytes * kRuns, turn.count * dim);
    Floats sums[kQueries][kColumns];
    FORERUN_UNROLL
    for (int query = 0; query < kQueries; ++query) {
      FORERUN_UNROLL
      for (int column = 0; column < kColumns; ++column) {
        sums[query][column] = load<Floats>(out + query * dim + first_dim + column * kLanes);
      }
    }
    for (const KvTile* tile = values.tiles; tile < values.tiles + values.tile_count; ++tile) {
      const int first = tile->column > values.first ? tile->column : values.first;
      const float* const end = weights + smaller(tile->end, values.end);
      const uint8_t* ahead = static_cast<const uint8_t*>(tile->upcoming) + start;
      const uint8_t* from = static_cast<const uint8_t*>(tile->data) +
                            (first - tile->column) * slot + first_dim * sizeof(Element);
      FORERUN_NO_UNROLL
      for (const float* weight = weights + first; weight < end;
           ++weight, from += slot, ahead += advance) {
        FORERUN_UNROLL
        for (int line = 0; line < kBytes; line += kCacheLine) {
          prefetch_stream(ahead + line, turn.to_first_level);
        }
        auto value = [&](int column) {
          const Floats codes = read(from, column * kLanes);
          return kScaled ? codes * load<float>(from + dim - first_dim) : codes;
        };
        add_outer(sums, value, [&](int query) { return splat(weight[query * kScoreStride]); });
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
  [[gnu::noinline]] static void mix_queries(const float* weights, const Values& values, float* sums,
                                            Turn turn) {
    constexpr int kRuns = runs_beside(kQueries);
    int d = 0;
    for (; d + kRuns * kKeyTile <= values.dim; d += kRuns * kKeyTile) {
      mix_dims<kQueries, kRuns>(weights, values, d, sums, turn);
    }
    for (; kRuns > 1 && d < values.dim; d += kKeyTile) {
      mix_dims<kQueries, 1>(weights, values, d, sums, turn);
    }
  }

  template <int kQueries = kMostQueries, class Work>
  static FORERUN_INLINE void with_constant(int queries, const Work& work) {
    if (queries == kQueries) return work(std::integral_constant<int, kQueries>());
    if constexpr (kQueries > 1) with_constant<kQueries - 1>(queries, work);
  }

  // Calls work(first query, turn, count as a compile-time constant) for the fewest tiles that
  // cover the queries, evenly filled.
  template <class Work>
  static FORERUN_INLINE void each_query_tile(int queries, const Work& work) {
    const int tiles = ceil_div(queries, kMostQueries);
    const bool to_first_level = prefers_first_level();
    for (int tile = 0, first = 0; tile < tiles; ++tile) {
      int count = ceil_div(queries - first, tiles - tile);
      // Eight sums leave the multipliers waiting, so on AVX2 five and three beat four and four.
      const bool is_thin = count * runs_beside(count) * kTileVectors <= 8;
      if (is_thin && tile + 1 < tiles && count < kMostQueries) ++count;
      with_constant(count,
                    [&](auto size) { work(first, Turn{tile, tiles, to_first_level}, size); });
      first += count;
    }
  }

  static void score(const float* queries, int query_count, int dim, const KvTile* tiles,
                    int tile_count, float* scores, int stride) {
    each_query_tile(query_count, [&](int first, Turn turn, auto size) {
      score_queries<size()>(queries + first * kQueryStride, dim, tiles, tile_count,
                            scores + first * stride, stride, turn);
    });
  }

  static void mix(const float* weights, int query_count, int dim, const KvTile* tiles,
                  int tile_count, int first_column, int end_column, float* sums) {
    const Values values{tiles, tile_count, first_column, end_column, dim};
    each_query_tile(query_count, [&](int first, Turn turn, auto size) {
      mix_queries<size()>(weights + first * kScoreStride, values, sums + first * dim, turn);
    });
  }
};

}  // namespace
}  // namespace forerun
