// Reading a call's Python arguments. Tensors are read through DLPack, so the library needs no torch
// to build and works with every release. The ops have checked their shapes.
#pragma once

#include <Python.h>

#include <memory>
#include <string>
#include <vector>

#include "dlpack.h"
#include "scratch.h"
#include "weight.h"

namespace fxcast {

// Thrown when a Python exception has been set.
struct PythonError {};

inline PyObject* checked(PyObject* object) {
  if (!object) throw PythonError{};
  return object;
}

[[noreturn]] inline void raise_type_error(const char* message) {
  PyErr_SetString(PyExc_TypeError, message);
  throw PythonError{};
}

class Owned {
 public:
  explicit Owned(PyObject* object) : object_(checked(object), Py_DecRef) {}
  operator PyObject*() const { return object_.get(); }

 private:
  std::unique_ptr<PyObject, void (*)(PyObject*)> object_;
};

// Looked up once, and kept for the life of the process.
struct Torch {
  PyObject* get_num_threads;
  const dlpack::Exchange* exchange;

  void load() {
    Owned module(PyImport_ImportModule("torch")), tensor(PyObject_GetAttrString(module, "Tensor"));
    get_num_threads = checked(PyObject_GetAttrString(module, "get_num_threads"));
    Owned capsule(PyObject_GetAttrString(tensor, "__dlpack_c_exchange_api__"));
    exchange = static_cast<dlpack::Exchange*>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
    if (!exchange) throw PythonError{};
    if (exchange->major_version == 1) return;
    PyErr_SetString(PyExc_ImportError, "this torch has a newer DLPack than fxcast reads");
    throw PythonError{};
  }
};

inline Torch torch;

inline Index to_index(PyObject* number) {
  Index value = PyLong_AsLongLong(number);
  if (value == -1 && PyErr_Occurred()) throw PythonError{};
  return value;
}

inline Index torch_threads() { return to_index(Owned(PyObject_CallNoArgs(torch.get_num_threads))); }

inline dlpack::Tensor describe(PyObject* tensor) {
  dlpack::Tensor description;
  if (torch.exchange->describe(tensor, &description)) throw PythonError{};
  return description;
}

inline Dtype dtype_of(const dlpack::Tensor& tensor) {
  if (tensor.code == dlpack::kFloat && tensor.bits == 32) return Dtype::float32;
  if (tensor.code == dlpack::kFloat && tensor.bits == 16) return Dtype::float16;
  if (tensor.code == dlpack::kBfloat) return Dtype::bfloat16;
  if (tensor.code == dlpack::kInt && tensor.bits == 64) return Dtype::int64;
  if (tensor.code == dlpack::kBool) return Dtype::boolean;
  raise_type_error("a kernel got a tensor of the wrong dtype");
}

// None is an empty view. A tensor with too few dimensions gets leading ones of size 1.
template <int Dims>
View<Dims> to_view(PyObject* object) {
  if (object == Py_None) return {};
  const dlpack::Tensor tensor = describe(object);
  const Index missing = Dims - tensor.rank;
  if (missing < 0) raise_type_error("a kernel got a tensor of the wrong rank");
  View<Dims> view{tensor.data, dtype_of(tensor)};
  for (Index dim = 0; dim < Dims; ++dim) {
    view.size[dim] = dim < missing ? 1 : tensor.sizes[dim - missing];
    view.stride[dim] = dim < missing ? 0 : tensor.strides[dim - missing];
  }
  if (std::count(view.size, view.size + Dims, 0))
    view.data = nullptr;
  else if (view.data)
    view.data += tensor.byte_offset;
  else
    raise_type_error("a kernel got a tensor whose storage has been freed");
  return view;
}

inline Weight to_weight(PyObject* tensor) {
  return describe(tensor).rank == 4 ? Weight(to_view<4>(tensor)) : Weight(to_view<2>(tensor));
}

// Hands out the arguments in order.
class Arguments {
 public:
  Arguments(PyObject* const* items, Py_ssize_t count) : next_(items), end_(items + count) {}

  template <int Dims>
  View<Dims> view() {
    return to_view<Dims>(take());
  }

  // A contiguous tensor that the kernel will fill.
  template <int Dims>
  View<Dims> result() {
    View<Dims> result = view<Dims>();
    Index bytes = element_size(result.dtype);
    for (Index size : result.size) bytes *= size;
    prefer_huge_pages(result.data, bytes);
    return result;
  }

  Weight weight() { return to_weight(take()); }

  template <class Item>
  std::vector<Item> list(Item (*read)(PyObject*)) {
    Owned tensors(PySequence_Tuple(take()));
    std::vector<Item> items(PyTuple_Size(tensors));
    for (size_t i = 0; i < items.size(); ++i) items[i] = read(PyTuple_GetItem(tensors, i));
    return items;
  }

  Index index() { return to_index(take()); }
  bool flag() { return take() == Py_True; }

  std::string text() {
    const char* text = PyUnicode_AsUTF8AndSize(take(), nullptr);
    if (!text) throw PythonError{};
    return text;
  }

  PyObject* take() {
    if (next_ == end_) raise_type_error("a kernel got too few arguments");
    return *next_++;
  }

 private:
  PyObject* const* next_;
  PyObject* const* end_;
};

}  // namespace fxcast
