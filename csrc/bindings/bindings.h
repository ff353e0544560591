// The Python module forerun._native. Every shape and index is checked on its way in.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "bindings/array.h"
#include "bindings/gil.h"
#include "core/check.h"

namespace forerun {

void bind_storage(nb::module_& module);
void bind_adapter(nb::module_& module);
void bind_program(nb::module_& module);
void bind_sampling(nb::module_& module);

}  // namespace forerun
