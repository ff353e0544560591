// Arrays from Python. Converting one, or freeing its memory, may give up the GIL, so nanobind is
// left to do neither; see gil.h.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <memory>

#include "bindings/gil.h"
#include "core/check.h"

namespace forerun {

namespace nb = nanobind;

// An argument that already has this type, and is contiguous. Any other is a TypeError.
template <class T, int kDimensions>
struct Array : nb::ndarray<T, nb::ndim<kDimensions>, nb::c_contig, nb::device::cpu> {
  using View = nb::ndarray<T, nb::ndim<kDimensions>, nb::c_contig, nb::device::cpu>;
  nb::object source;  // the argument itself
};

// An array that was cut from bytes may start anywhere.
template <class AnyArray>
auto* aligned_data(const AnyArray& array, size_t alignment = alignof(typename AnyArray::Scalar)) {
  check(reinterpret_cast<uintptr_t>(array.data()) % alignment == 0, "an array is not aligned");
  return array.data();
}

// Keeps the memory beyond the call. Holding the view also keeps a bytearray or a map from being
// emptied. The source outlives the view, so that the memory is freed here.
template <class AnyArray>
std::shared_ptr<const void> owner_of(const AnyArray& array) {
  const auto release = [](AnyArray* held) {
    PyObject* source = held->source.release().ptr();
    delete held;
    sleep_if_ended([source] { Py_DecRef(source); });
  };
  return {new AnyArray(array), release};
}

}  // namespace forerun

template <class T, int kDimensions>
struct nanobind::detail::type_caster<forerun::Array<T, kDimensions>> {
  using Array = forerun::Array<T, kDimensions>;
  using View = typename Array::View;
  NB_TYPE_CASTER(Array, make_caster<View>::Name)

  bool from_python(handle source, uint32_t, cleanup_list*) noexcept {
    value.source = borrow(source);
    return !source.is_none() && try_cast<View>(source, value, /*convert=*/false);
  }
};
