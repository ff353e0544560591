#include "ops/routing.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "core/check.h"

namespace forerun {
namespace {

// Merits are kept above this, so that a choice exists even when broken weights give NaN.
constexpr float kExcluded = -std::numeric_limits<float>::infinity();

float usable(float merit) {
  return merit > kExcluded ? merit : std::numeric_limits<float>::lowest();
}

// The first of the largest merits, which is then excluded.
int take_best(const Kernels& kernels, float* merits, int count) {
  const int best = static_cast<int>(
      std::find(merits, merits + count - 1, kernels.maximum(merits, count)) - merits);
  merits[best] = kExcluded;
  return best;
}

void exclude_groups(const Kernels& kernels, const Routing& routing, float* merits, int experts,
                    float* group_merits) {
  const int size = experts / routing.groups;
  for (int group = 0; group < routing.groups; ++group) {
    float best = kExcluded;
    float second = kExcluded;
    for (float merit : std::span(merits + group * size, size)) {
      second = std::max(second, std::min(best, merit));
      best = std::max(best, merit);
    }
    group_merits[group] = usable(size > 1 ? best + second : best);
  }
  for (int i = 0; i < routing.active_groups; ++i) take_best(kernels, group_merits, routing.groups);
  for (int group = 0; group < routing.groups; ++group) {
    if (group_merits[group] != kExcluded) std::fill_n(merits + group * size, size, kExcluded);
  }
}

// `scratch` has room for three floats an expert.
void route_row(const Kernels& kernels, const Routing& routing, const float* scores, int experts,
               int row, float* scratch, Visit* visits) {
  float* weights = scratch;
  float* merits = scratch + experts;
  if (routing.sigmoid) {
    kernels.activate(Activation::sigmoid, scores, nullptr, experts, weights);
  } else {
    const float peak = kernels.maximum(scores, experts);
    const float share = 1.f / kernels.exponentiate(scores, experts, peak, 1.f, weights);
    for (int i = 0; i < experts; ++i) weights[i] *= share;
  }
  // Where the scores rank as the weights do they are used, since rounding ties fewer of them.
  const bool has_groups = routing.active_groups < routing.groups;
  if (routing.selection_bias.empty()) {
    std::copy_n(has_groups ? weights : scores, experts, merits);
  } else {
    std::transform(weights, weights + experts, routing.selection_bias.data(), merits, std::plus());
  }
  std::transform(merits, merits + experts, merits, usable);
  if (has_groups) exclude_groups(kernels, routing, merits, experts, merits + experts);

  float total = 0;
  for (Visit& visit : std::span(visits, routing.active)) {
    const int expert = take_best(kernels, merits, experts);
    visit = {expert, row, weights[expert]};
    total += visit.weight;
  }
  for (Visit& visit : std::span(visits, routing.active)) {
    if (routing.renormalize) visit.weight /= total + routing.epsilon;
    if (!routing.scales.empty()) visit.weight *= routing.scales[visit.expert];
  }
}

}  // namespace

void check_routing(const Routing& routing, int experts) {
  check(routing.groups >= 1 && experts % routing.groups == 0, "the groups must divide the experts");
  check(routing.active_groups >= 1 && routing.active_groups <= routing.groups,
        "too many groups of experts a row");
  check(routing.active >= 1 && routing.active <= 1024 &&
            routing.active <= experts / routing.groups * routing.active_groups,
        "too many experts a row");
  for (const std::vector<float>* values : {&routing.selection_bias, &routing.scales}) {
    check(values->empty() || std::ssize(*values) == experts,
          "each expert needs one selection bias and one scale");
  }
}

std::vector<Visit> route(const Pass& pass, Value scores, const Routing& routing) {
  constexpr int kTaskRows = 8;
  const int experts = scores.width;
  const std::vector<float*> scratch = pass.device.scratch().for_each_thread(size_t{3} * experts);
  std::vector<Visit> by_row(size_t{1} * pass.rows * routing.active);
  pass.share_if_long(ceil_div(pass.rows, kTaskRows), [&](int task, int thread) {
    for (int row = task * kTaskRows; row < std::min(pass.rows, (task + 1) * kTaskRows); ++row) {
      route_row(pass.device.kernels, routing, pass.row(scores, row), experts, row, scratch[thread],
                &by_row[row * routing.active]);
    }
  });

  std::vector<int> places(experts + 1);
  for (Visit visit : by_row) ++places[visit.expert + 1];
  std::partial_sum(places.begin(), places.end(), places.begin());
  std::vector<Visit> by_expert(by_row.size());
  for (Visit visit : by_row) by_expert[places[visit.expert]++] = visit;
  return by_expert;
}

}  // namespace forerun
