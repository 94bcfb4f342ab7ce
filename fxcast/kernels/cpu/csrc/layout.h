// Whether a tensor has the sizes and strides that a graph was compiled for.
#pragma once

#include "arguments.h"

namespace fxcast {

// Both are tuples. Says no, and raises nothing, for whatever it cannot read.
inline bool has_layout(PyObject* object, PyObject* sizes, PyObject* strides) {
  dlpack::Tensor tensor;
  bool has = !torch.exchange->describe(object, &tensor) && PyTuple_Size(sizes) == tensor.rank &&
             PyTuple_Size(strides) == tensor.rank;
  auto is_at = [](PyObject* tuple, Index dim, int64_t value) {
    PyObject* item = PyTuple_GetItem(tuple, dim);
    return PyLong_CheckExact(item) && PyLong_AsLongLong(item) == value;
  };
  for (Index dim = 0; has && dim < tensor.rank; ++dim)
    has = is_at(sizes, dim, tensor.sizes[dim]) &&
          (tensor.sizes[dim] <= 1 || is_at(strides, dim, tensor.strides[dim]));
  if (!has) PyErr_Clear();
  return has;
}

// Takes torch's `assert_size_stride` and then its arguments, and calls it only if it may fail.
inline PyObject* assert_layout(PyObject*, PyObject* const* items, Py_ssize_t count) {
  if (count < 4) return PyErr_Format(PyExc_TypeError, "assert_layout got too few arguments");
  if (has_layout(items[1], items[2], items[3])) return Py_NewRef(Py_None);
  return PyObject_CallFunctionObjArgs(items[0], items[1], items[2], items[3],
                                      count > 4 ? items[4] : nullptr, nullptr);
}

}  // namespace fxcast
