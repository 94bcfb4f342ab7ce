// Whether weights and their half copies are as the weight cache noted them.
#pragma once

#include "arguments.h"

namespace fxcast {

// Notes follow each other, each with its sample. runtime/cache/shortcut.py writes them.
struct Note {
  int64_t position, identity, address;
  int64_t version, copy_version;  // A weight that has no version has -1.
  int64_t start, step, count;     // Of the sample, in elements.

  const int64_t* sample() const { return &count + 1; }
  const Note* next() const { return reinterpret_cast<const Note*>(sample() + count); }
};

inline bool has_version(PyObject* version_of, PyObject* tensor, int64_t version) {
  return to_index(Owned(PyObject_CallFunctionObjArgs(version_of, tensor, nullptr))) == version;
}

inline bool is_as_noted(const Note& note, PyObject* weight, PyObject* copy, PyObject* version_of) {
  if (reinterpret_cast<int64_t>(weight) != note.identity) return false;
  const dlpack::Tensor tensor = describe(weight);
  const auto* values = reinterpret_cast<const int32_t*>(tensor.data + tensor.byte_offset);
  if (reinterpret_cast<int64_t>(values) != note.address) return false;
  int64_t difference = 0;
  for (Index i = 0; i < note.count; ++i)
    difference |= values[note.start + i * note.step] ^ note.sample()[i];
  return !difference && (note.version < 0 || has_version(version_of, weight, note.version)) &&
         has_version(version_of, copy, note.copy_version);
}

// `notes` is bytes and `copies` a list. The weights are among `inputs`, a tuple.
inline bool are_as_noted(PyObject* version_of, PyObject* notes, PyObject* copies,
                         PyObject* inputs) {
  auto* note = reinterpret_cast<const Note*>(PyBytes_AsString(notes));
  if (!note) throw PythonError{};
  for (Index i = 0, count = PyList_Size(copies); i < count; ++i, note = note->next()) {
    PyObject* weight = checked(PyTuple_GetItem(inputs, note->position));
    if (!is_as_noted(*note, weight, PyList_GetItem(copies, i), version_of)) return false;
  }
  return true;
}

}  // namespace fxcast
