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

// A tensor with too few dimensions gets leading ones of size 1.
template <int Dims>
View<Dims> view_of(const dlpack::Tensor& tensor) {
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

// None is an empty view.
template <int Dims>
View<Dims> to_view(PyObject* object) {
  return object == Py_None ? View<Dims>{} : view_of<Dims>(describe(object));
}

// All dimensions but the last, as one.
inline Matrix to_rows(PyObject* object) {
  dlpack::Tensor tensor = describe(object);
  if (tensor.rank <= 2) return view_of<2>(tensor);
  const int last = tensor.rank - 1;
  int64_t sizes[] = {1, tensor.sizes[last]}, strides[] = {0, tensor.strides[last]};
  for (int dim = last - 1; dim >= 0; --dim) {
    if (sizes[0] == 1)
      strides[0] = tensor.strides[dim];
    else if (tensor.sizes[dim] > 1 && tensor.strides[dim] != sizes[0] * strides[0])
      raise_type_error("a kernel got rows that are not evenly spaced");
    sizes[0] *= tensor.sizes[dim];
  }
  tensor.rank = 2, tensor.sizes = sizes, tensor.strides = strides;
  return view_of<2>(tensor);
}

// A contiguous tensor that the kernel will fill.
template <int Dims>
View<Dims> as_result(const View<Dims>& view) {
  Index bytes = element_size(view.dtype);
  for (Index size : view.size) bytes *= size;
  prefer_huge_pages(view.data, bytes);
  return view;
}

inline Matrix to_result(PyObject* tensor) { return as_result(to_view<2>(tensor)); }

// Only an LSTM has a cell.
struct State {
  View<3> hidden, cell;
};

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

  template <int Dims>
  View<Dims> result() {
    return as_result(view<Dims>());
  }

  Matrix rows() { return to_rows(take()); }

  State state() {
    PyObject* parts = take();
    auto part = [&](Index i) { return to_view<3>(Owned(PySequence_GetItem(parts, i))); };
    return {part(0), PySequence_Size(parts) == 2 ? part(1) : View<3>{}};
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
