// Chooses each row's experts, and weighs them.
#pragma once

#include <vector>

#include "ops/ops.h"

namespace forerun {

struct Visit {
  int expert;
  int row;
  float weight;
};

void check_routing(const Routing& routing, int experts);

// Every row's visits, by expert and then by row.
std::vector<Visit> route(const Pass& pass, Value scores, const Routing& routing);

}  // namespace forerun
