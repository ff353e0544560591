#include "bindings/bindings.h"
#include "core/device.h"
#include "sampling/sampler.h"

namespace forerun {
namespace {

using namespace nb::literals;
using Logits = Array<const float, 1>;
using Ids = Array<const int32_t, 1>;
// The fields of forerun.backends.sampling.LogitEdits and SamplingFilters, in order.
using EditFields = std::tuple<Array<const uint32_t, 1>, Ids, Ids, Array<const float, 1>, Ids, int,
                              float, float, float>;
using FilterFields = std::tuple<float, int, float, float>;
using Ranking = std::vector<std::pair<int, float>>;

template <class T>
std::span<const T> view(const Array<const T, 1>& array) {
  check(array.size() <= 1 << 28, "an array is too long to sample with");
  return {aligned_data(array), array.size()};
}

LogitEdits edits_from(const std::optional<EditFields>& fields) {
  if (!fields) return {};
  const auto& [allowed, banned, bias_tokens, bias_values, history, prompt_length, repetition,
               frequency, presence] = *fields;
  return {view(allowed), view(banned), view(bias_tokens), view(bias_values), view(history),
          prompt_length, repetition,   frequency,         presence};
}

SamplingFilters filters_from(const FilterFields& fields) {
  const auto& [temperature, top_k, top_p, min_p] = fields;
  return {temperature, top_k, top_p, min_p};
}

Ranking ranking_of(const std::vector<Scored>& entries) {
  Ranking ranking;
  for (Scored entry : entries) ranking.emplace_back(entry.token, entry.score);
  return ranking;
}

Ranking sample_row(Device& device, Logits logits, const std::optional<EditFields>& edits,
                   FilterFields filters, uint64_t seed, uint64_t position, int count) {
  return ranking_of(sample(device, view(logits), edits_from(edits), filters_from(filters), seed,
                           position, count));
}

void fill_probabilities(Device& device, Logits logits, const std::optional<EditFields>& edits,
                        FilterFields filters, Array<float, 1> out) {
  check(out.size() == logits.size(), "the result must be as long as the logits");
  probabilities(device, view(logits), edits_from(edits), filters_from(filters), aligned_data(out));
}

std::tuple<float, int, Ranking> row_logprobs(Device& device, Logits logits, int token, int count) {
  const TokenLogprobs found = logprobs(device, view(logits), token, count);
  return {found.logprob, found.rank, ranking_of(found.top)};
}

}  // namespace

void bind_sampling(nb::module_& module) {
  module.def("sample", sample_row, "device"_a, "logits"_a, "edits"_a.none(), "filters"_a, "seed"_a,
             "position"_a, "count"_a);
  module.def("probabilities", fill_probabilities, "device"_a, "logits"_a, "edits"_a.none(),
             "filters"_a, "out"_a);
  module.def("logprobs", row_logprobs);
}

}  // namespace forerun
