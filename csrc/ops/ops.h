// The operations that a program is recorded from. Each checks its shapes when it is recorded.
#pragma once

#include <vector>

#include "core/kv_cache.h"
#include "core/program.h"

namespace forerun {

struct Linear {
  Matrix matrix;
  std::vector<float> bias;  // [outputs], or empty
};

// Several layers that read the same input share its preparation and one round of the threads.
std::vector<Value> linears(Program& program, Value x, std::vector<Linear> layers, bool exact);

struct LinearStep {
  std::vector<Value> writes;
  Program::Action action;
};

// What `linears` would record, for an operation that runs the products itself, on rows it picks.
std::vector<LinearStep> plan_linears(const Kernels& kernels, Value x, std::vector<Linear> layers,
                                     const std::vector<Value>& results, bool exact);

// down(activation(gate(x)) * up(x))
struct Expert {
  Matrix gate;
  Matrix up;
  Matrix down;
};

struct ExpertOptions {
  int active;        // experts a row
  bool renormalize;  // their weights sum to one, rather than all the experts' weights
  Activation activation;
};

// Sends each row to its best-scoring experts, and sums their answers by the softmax of the scores.
Value experts(Program& program, Value x, Value scores, const std::vector<Expert>& members,
              ExpertOptions options, bool exact);

struct AttentionOptions {
  int layer;
  float scale;
  int window;          // how many positions a row sees, itself included; 0 for all
  float softcap;       // scores become softcap * tanh(score / softcap); 0 for none
  int first_position;  // earlier positions hold no row, and are never attended to
  int table = 0;       // which of a span's block tables this layer uses
};

// Stores the rows' keys and values in the cache, then attends to each row's ancestors there.
Value attention(Program& program, Value queries, Value keys, Value values, KvCache cache,
                AttentionOptions options);

// The table's row for each token.
Value embed(Program& program, Matrix table);
// The table's row for each position plus `offset`.
Value embed_positions(Program& program, Matrix table, int offset);
// [cosines | sines] of each row's position times each frequency, times `scale`.
Value rotary_angles(Program& program, std::vector<float> frequencies, float scale);
// Rotates the two halves of each head's leading dimensions.
Value rotate(Program& program, Value x, Value angles, int head_dim);
// Normalizes each run of gain.size() values: the whole row, or each head.
Value normalize(Program& program, Value x, std::vector<float> gain, std::vector<float> bias,
                float epsilon, bool centred);
Value activate(Program& program, Value x, Activation activation);
// activation(gate) * x
Value gate(Program& program, Value gates, Value x, Activation activation);
Value add(Program& program, Value a, Value b);
Value scale(Program& program, Value x, float factor);
Value concatenate(Program& program, std::vector<Value> parts);
// The `width` columns from `start` on.
Value slice(Program& program, Value x, int start, int width);

}  // namespace forerun
