// The Python module forerun._native. Every shape and index is checked on its way in.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "core/check.h"

namespace forerun {

namespace nb = nanobind;

template <class T, int kDimensions>
using Array = nb::ndarray<T, nb::ndim<kDimensions>, nb::c_contig, nb::device::cpu>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

void bind_storage(nb::module_& module);
void bind_program(nb::module_& module);
void bind_sampling(nb::module_& module);

}  // namespace forerun
