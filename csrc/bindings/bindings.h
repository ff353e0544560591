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
#include <unistd.h>

#include "core/check.h"

namespace forerun {

namespace nb = nanobind;

template <class T, int kDimensions>
using Array = nb::ndarray<T, nb::ndim<kDimensions>, nb::c_contig, nb::device::cpu>;

// An array that was cut from bytes may start anywhere.
template <class AnyArray>
auto* aligned_data(const AnyArray& array, size_t alignment = alignof(typename AnyArray::Scalar)) {
  check(reinterpret_cast<uintptr_t>(array.data()) % alignment == 0, "an array is not aligned");
  return array.data();
}

// Lets other Python threads run. No array may be released meanwhile, since that takes the GIL.
class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;

  // An exiting interpreter ends a daemon thread here by unwinding its stack, which would abort the
  // process. The thread sleeps instead, as Python 3.14 has it do.
  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      while (true) pause();
    }
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

void bind_storage(nb::module_& module);
void bind_program(nb::module_& module);
void bind_sampling(nb::module_& module);

}  // namespace forerun
