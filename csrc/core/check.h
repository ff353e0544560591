#pragma once

#include <stdexcept>

namespace forerun {

// Guards what Python passes in. The binding turns the exception into a ValueError.
inline void check(bool holds, const char* requirement) {
  if (!holds) throw std::invalid_argument(requirement);
}

}  // namespace forerun
