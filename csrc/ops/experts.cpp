// A mixture of experts. Each expert's weights are read once, for all the rows sent to it.
//
// A product's row never depends on the rows beside it, and a row's experts are added in the order
// of their numbers, so the result is the same in any batch.
#include <algorithm>
#include <cmath>
#include <utility>

#include "core/check.h"
#include "ops/ops.h"

namespace forerun {
namespace {

struct Visit {
  int row;
  float weight;
};

// By expert, the rows that go to it.
using Routes = std::vector<std::vector<Visit>>;

Routes route(const Pass& pass, Value scores, const ExpertOptions& options) {
  Routes routes(scores.width);
  std::vector<float> shares(scores.width);
  std::vector<int> chosen;
  for (int row = 0; row < pass.rows; ++row) {
    const float* score = pass.row(scores, row);
    const float best = *std::max_element(score, score + scores.width);
    float total = 0;
    for (int expert = 0; expert < scores.width; ++expert) {
      total += shares[expert] = std::exp(score[expert] - best);
    }
    chosen.clear();
    float chosen_total = 0;
    for (int pick = 0; pick < options.active; ++pick) {
      // Searching, unlike sorting, stays in bounds when broken weights give NaN.
      int next = -1;
      for (int expert = 0; expert < scores.width; ++expert) {
        const bool better = next < 0 || score[expert] > score[next];
        if (better && std::ranges::find(chosen, expert) == chosen.end()) next = expert;
      }
      chosen.push_back(next);
      chosen_total += shares[next];
    }
    for (int expert : chosen) {
      routes[expert].push_back(
          {row, shares[expert] / (options.renormalize ? chosen_total : total)});
    }
  }
  return routes;
}

void run_steps(const std::vector<LinearStep>& steps, const Pass& pass) {
  for (const LinearStep& step : steps) step.action(pass);
}

}  // namespace

Value experts(Program& program, Value x, Value scores, const std::vector<Expert>& members,
              ExpertOptions options, bool exact) {
  check(std::ssize(members) == scores.width, "each expert needs one score");
  check(options.active >= 1 && options.active <= scores.width, "too many experts a row");

  // One expert's working rows. No expert gets more rows than the pass has.
  const int inner_width = members[0].gate.layout.outputs;
  const Value gathered = program.new_value(x.width);
  const Value gates = program.new_value(inner_width);
  const Value ups = program.new_value(inner_width);
  const Value inner = program.new_value(inner_width);
  const Value answers = program.new_value(x.width);
  const Value out = program.new_value(x.width);

  const Kernels& kernels = program.device.kernels;
  std::vector<std::vector<LinearStep>> widen, narrow;  // by expert
  for (const Expert& expert : members) {
    widen.push_back(
        plan_linears(kernels, gathered, {{expert.gate, {}}, {expert.up, {}}}, {gates, ups}, exact));
    narrow.push_back(plan_linears(kernels, inner, {{expert.down, {}}}, {answers}, exact));
  }

  auto action = [=](const Pass& pass) {
    const Routes routes = route(pass, scores, options);
    pass.each_row(x.width, [&](int row) { std::fill_n(pass.row(out, row), x.width, 0.f); });
    Pass part = pass;
    for (int expert = 0; expert < scores.width; ++expert) {
      const std::vector<Visit>& visits = routes[expert];
      if (visits.empty()) continue;
      part.rows = static_cast<int>(visits.size());
      part.each_row(x.width, [&](int row) {
        std::copy_n(pass.row(x, visits[row].row), x.width, part.row(gathered, row));
      });
      run_steps(widen[expert], part);
      part.each_row(inner_width, [&](int row) {
        part.device.kernels.activate(options.activation, part.row(gates, row), part.row(ups, row),
                                     inner_width, part.row(inner, row));
      });
      run_steps(narrow[expert], part);
      part.each_row(x.width, [&](int row) {
        const float* answer = part.row(answers, row);
        const float weight = visits[row].weight;
        float* __restrict sum = pass.row(out, visits[row].row);
        for (int i = 0; i < x.width; ++i) sum[i] += weight * answer[i];
      });
    }
  };
  program.append("experts", {x, scores}, {gathered, gates, ups, inner, answers, out}, action);
  return out;
}

}  // namespace forerun
