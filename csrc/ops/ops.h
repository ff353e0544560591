// The operations that a program is recorded from. Each checks its shapes when it is recorded.
#pragma once

#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "core/kv_cache.h"
#include "core/program.h"
#include "core/state_cache.h"

namespace forerun {

struct Linear {
  Matrix matrix;
  std::vector<float> bias;  // [outputs], or empty
};

// Several layers that read the same input share its preparation and one job of the threads.
std::vector<Value> linears(Program& program, Value x, std::vector<Linear> layers, bool exact);

// Cuts each row into one equal part for each layer, and joins the parts' products.
Value head_linears(Program& program, Value x, std::vector<Linear> layers, bool exact);

// down(activation(gate(x)) * up(x)), or without a gate down(activation(up(x)))
struct Expert {
  std::optional<Linear> gate;
  Linear up;
  Linear down;
};

// See Kernels::clamped_swiglu.
struct ClampedSwiglu {
  float limit;
  float slope;
};

using ExpertActivation = std::variant<Activation, ClampedSwiglu>;

// How a row's scores choose its experts; see forerun.backends.ops.Experts.
struct Routing {
  int active;                         // experts a row
  bool renormalize;                   // their weights are divided by their sum plus `epsilon`
  bool sigmoid;                       // or else softmax, turns scores into weights
  std::vector<float> selection_bias;  // [experts], or empty
  int groups;
  int active_groups;
  float epsilon;
  std::vector<float> scales;  // [experts], or empty
};

// Sends each row to its best-scoring experts, and sums their answers, each times its weight.
Value experts(Program& program, Value x, Value scores, std::vector<Expert> members, Routing routing,
              ExpertActivation activation, bool exact);

struct AttentionOptions {
  int layer;
  float scale;
  int window;                      // how many positions a row sees, itself included; 0 for all
  float softcap;                   // scores become softcap * tanh(score / softcap); 0 for none
  int first_position;              // earlier positions hold no row, and are never attended to
  int table = 0;                   // which of a span's block tables this layer uses
  std::vector<float> sinks = {};   // by query head, a score with no value; or empty
  bool causal = true;              // or else a row also sees the later rows of its span
  bool window_from_start = false;  // all rows of a span have the window of its first
};

// Of the whole groups of `size` positions, those that each row sees. Their numbers ascend, and are
// floats. A row that has no more whole groups than would fit here sees all, and lists nothing.
struct ChosenGroups {
  Value numbers;
  int size;
  int first_position;  // where group 0 starts

  int whole_before(int position) const { return (position - first_position) / size; }
};

// Stores the rows' keys and values in the cache, if given, then attends to each row's ancestors.
// A cache without values has its keys serve as both.
Value attention(Program& program, Value queries, std::optional<Value> keys,
                std::optional<Value> values, KvCache cache, AttentionOptions options,
                std::optional<ChosenGroups> chosen = {});

// Stores the rows' index keys in a cache of one head without values, and chooses `count` groups of
// `size` positions for each row; see forerun.backends.ops.Indexer.
ChosenGroups choose_groups(Program& program, Value queries, Value keys, KvCache cache, int layer,
                           int table, int size, int count, int first_position);

// A causal depthwise convolution along each row's ancestors.
// `state` counts among the cache's convolutions. `weights` are [taps][width], the row's own last.
Value convolve(Program& program, Value x, StateCache cache, int state,
               const std::vector<float>& weights, std::vector<float> bias, Activation activation);

struct RecurrenceInputs {
  Value queries;
  Value keys;
  Value values;
  Value steps;
  std::optional<Value> betas;  // under the delta rule
};

// See forerun.backends.ops.Recurrence. Each vector is [heads], and `skip` may be empty.
struct RecurrenceOptions {
  bool tiled;  // head j reads key head j % key heads, and not j / (heads / key heads)
  std::vector<float> rates;
  std::vector<float> step_bias;
  std::vector<float> skip;
  float least_step;
  float most_step;
};

// Gated DeltaNet or Mamba-2 along each row's ancestors. `state` counts among the cache's
// recurrences.
Value recur(Program& program, RecurrenceInputs inputs, StateCache cache, int state,
            RecurrenceOptions options);

// Gives slot `target` the states of `source` after these logged rows, at once and in all layers.
void replay(Device& device, const StateCache& cache, int source, int target,
            std::span<const int32_t> log_rows);

// The table's row for each token.
Value embed(Program& program, Matrix table);
// The table's row for each position plus `offset`.
Value embed_positions(Program& program, Matrix table, int offset);
// [cosines | sines] of each row's position times each frequency, times `scale`.
Value rotary_angles(Program& program, std::vector<float> frequencies, float scale);
// Rotates the two halves of each head's leading dimensions.
Value rotate(Program& program, Value x, Value angles, int head_dim);
// Normalizes each run of gain.size() values: the whole row, or each head. If `group` is not 0,
// each run of that many within those has its own mean square.
Value normalize(Program& program, Value x, std::vector<float> gain, std::vector<float> bias,
                float epsilon, bool centred, int group = 0);
Value activate(Program& program, Value x, Activation activation);
// activation(gates) * x. If there are fewer gates, each serves an equal run of x.
Value gate(Program& program, Value gates, Value x, Activation activation);
// The dot product of each of so many equal runs.
Value dots(Program& program, Value a, Value b, int runs);
// sign(x) * sqrt(max(|x|, 1e-6))
Value signed_sqrt(Program& program, Value x);
Value add(Program& program, Value a, Value b);
Value scale(Program& program, Value x, float factor);
// x * (1 + strength * log(1 + position / period)), the division rounding down
Value scale_by_position(Program& program, Value x, float strength, int period);
Value concatenate(Program& program, std::vector<Value> parts);
// The `width` columns from `start` on, as a view where that is possible.
Value slice(Program& program, Value x, int start, int width);
Value select_columns(Program& program, Value x, std::vector<int32_t> columns);

}  // namespace forerun
