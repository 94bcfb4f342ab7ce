// Reading a call's Python arguments. Tensors are read through their Python methods, so the library
// needs no torch to build and works with every release. The ops have checked their shapes.
#pragma once

#include <Python.h>

#include <memory>
#include <string>
#include <vector>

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
  PyObject *data_ptr, *dtype, *shape, *stride, *get_num_threads;
  PyObject* dtypes[5];  // In the order of `Dtype`.

  void load() {
    Owned module(PyImport_ImportModule("torch"));
    auto name = [](const char* text) { return checked(PyUnicode_InternFromString(text)); };
    auto member = [&](const char* text) { return checked(PyObject_GetAttrString(module, text)); };
    *this = {name("data_ptr"),
             name("dtype"),
             name("shape"),
             name("stride"),
             member("get_num_threads"),
             {member("float32"), member("float16"), member("bfloat16"), member("int64"),
              member("bool")}};
  }
};

inline Torch torch;

inline Index to_index(PyObject* number) {
  Index value = PyLong_AsLongLong(number);
  if (value == -1 && PyErr_Occurred()) throw PythonError{};
  return value;
}

inline Index torch_threads() { return to_index(Owned(PyObject_CallNoArgs(torch.get_num_threads))); }

// None is an empty view. A tensor with too few dimensions gets leading ones of size 1.
template <int Dims>
View<Dims> to_view(PyObject* tensor) {
  View<Dims> view;
  if (tensor == Py_None) return view;
  Owned dtype(PyObject_GetAttr(tensor, torch.dtype)), shape(PyObject_GetAttr(tensor, torch.shape));
  Owned stride(PyObject_CallMethodObjArgs(tensor, torch.stride, nullptr));
  Owned data(PyObject_CallMethodObjArgs(tensor, torch.data_ptr, nullptr));
  auto found = std::find(std::begin(torch.dtypes), std::end(torch.dtypes), (PyObject*)dtype);
  const Index missing = Dims - PyTuple_Size(shape);
  if (found == std::end(torch.dtypes) || missing < 0)
    raise_type_error("a kernel got a tensor of the wrong dtype or rank");
  view.dtype = static_cast<Dtype>(found - torch.dtypes);
  view.data = static_cast<char*>(PyLong_AsVoidPtr(data));
  for (Index dim = 0; dim < Dims; ++dim) {
    view.size[dim] = dim < missing ? 1 : to_index(PyTuple_GetItem(shape, dim - missing));
    view.stride[dim] = dim < missing ? 0 : to_index(PyTuple_GetItem(stride, dim - missing));
  }
  if (!view.data && std::count(view.size, view.size + Dims, 0) == 0)
    raise_type_error("a kernel got a tensor whose storage has been freed");
  return view;
}

inline Weight to_weight(PyObject* tensor) {
  const bool is_packed = PyTuple_Size(Owned(PyObject_GetAttr(tensor, torch.shape))) == 4;
  return is_packed ? Weight(to_view<4>(tensor)) : Weight(to_view<2>(tensor));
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

 private:
  PyObject* take() {
    if (next_ == end_) raise_type_error("a kernel got too few arguments");
    return *next_++;
  }

  PyObject* const* next_;
  PyObject* const* end_;
};

}  // namespace fxcast
