// Chooses each row's experts, and weighs them.
#pragma once

#include <vector>

#include "ops/ops.h"

namespace forerun {

// One row sent to one expert, with the weight of that expert's answer.
struct Visit {
  int expert;
  int row;
  float weight;
};

void check_routing(const Routing& routing, int experts);

// Every row's visits, by expert and then by row.
std::vector<Visit> route(const Pass& pass, Value scores, const Routing& routing);

}  // namespace forerun
