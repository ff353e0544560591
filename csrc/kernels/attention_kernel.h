// What the host knows of attention's kernels.
//
// Scores are in bits: a key's weight is 2^score, which is cheaper than e^score.
#pragma once

namespace forerun {

// In int8, each key and each value is followed by its f32 scale.
enum class KvType { f32, f16, int8 };

constexpr int kKeyTile = 16;
constexpr int kLargestHead = 1024;
constexpr int kSegment = 256;  // positions that are scored, weighed and mixed together

// Fixed strides let one register address a dozen queries. Neither is a multiple of a page, so
// that the rows fall in different sets of the cache.
constexpr int kQueryStride = kLargestHead + kKeyTile;
// A tile's 16 scores may hang over either end of the range that is asked for.
constexpr int kScoreStride = kSegment + 2 * kKeyTile;

// The keys or the values of up to 16 consecutive positions.
struct KvTile {
  const void* data;      // keys [dim][16], and in int8 then 16 scales; or values [16][dim]
  int column;            // of its first lane, among the scores
  int end;               // the column after its last
  const void* upcoming;  // a tile to prefetch meanwhile
};

// An unnormalized softmax-weighted sum for each of some queries, over one or more segments.
struct Partial {
  int queries;
  int dim;
  float* sums;    // [queries][dim]
  float* peaks;   // [queries, padded to 16], the largest score
  float* totals;  // likewise, the sum of 2^(score - peak)
};

struct AttentionKernel {
  // Rounds [count] floats, a multiple of 16, to the cache's type.
  void (*narrow)(const float* from, void* to, int count);
  // scores[query * stride + column + lane] = queries[query * kQueryStride] . key, for all 16 lanes.
  // Later tiles overwrite earlier.
  void (*score)(const float* queries, int query_count, int dim, const KvTile* tiles, int tile_count,
                float* scores, int stride);
  // Turns each query's `count` scores into 2^(score - peak), and may overwrite 15 more.
  void (*weigh)(float* scores, int query_count, int count, float* peaks, float* totals);
  // sums[query] += weights[query * kScoreStride + column] * value, for one column of [first, end)
  // after another. The tiles are those that hold these columns.
  void (*mix)(const float* weights, int query_count, int dim, const KvTile* tiles, int tile_count,
              int first, int end, float* sums);
  // Adds the partial of later positions to that of all before them.
  void (*merge)(const Partial& all, const Partial& next);
};

}  // namespace forerun
