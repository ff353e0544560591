// From one row of logits to tokens and log-probabilities.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/device.h"

namespace forerun {

// Changes to the logits, in the order of these fields. Ids outside the row are skipped.
struct LogitEdits {
  std::span<const uint32_t> allowed;  // a bit a token; empty allows all
  std::span<const int32_t> banned;
  std::span<const int32_t> bias_tokens;
  std::span<const float> bias_values;
  std::span<const int32_t> history;  // the prompt, then the output so far
  int prompt_length = 0;
  float repetition_penalty = 1;
  float frequency_penalty = 0;
  float presence_penalty = 0;
};

struct SamplingFilters {
  float temperature;  // 0 is greedy
  int top_k;          // 0 is off
  float top_p;
  float min_p;
};

struct Scored {
  int token;
  float score;
};

struct TokenLogprobs {
  float logprob;
  int rank;                 // from 1
  std::vector<Scored> top;  // best first
};

// The `count` best tokens, best first: the first is the sample. Each score is the token's share
// of weight / time among them (see noise.h) or, when greedy, of the softmax, which is computed only
// when count > 1. Empty if the edits leave no token.
std::vector<Scored> sample(Device& device, std::span<const float> logits, const LogitEdits& edits,
                           const SamplingFilters& filters, uint64_t seed, uint64_t position,
                           int count);

// The distribution [logits.size()] that `sample` draws from.
void probabilities(Device& device, std::span<const float> logits, const LogitEdits& edits,
                   const SamplingFilters& filters, float* out);

// A token's log-probability and rank, and the top `count`, from the unedited logits.
TokenLogprobs logprobs(Device& device, std::span<const float> logits, int token, int count);

}  // namespace forerun
