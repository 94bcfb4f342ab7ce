// The Python module. It is built once for each instruction set, as a library of its own, so that
// the linker cannot hand one build's inline functions to another.
#pragma once

// Python.h must come before any standard header.
#include "arguments.h"

#include "layout.h"
#include "matmul.h"
#include "rnn_backward.h"
#include "rnn_forward.h"
#include "scan.h"
#include "sru.h"
#include "watch.h"

namespace fxcast {

template <class Body>
void without_gil(Body body) {
  const Index threads = torch_threads();
  std::unique_ptr<PyThreadState, void (*)(PyThreadState*)> state(PyEval_SaveThread(),
                                                                 PyEval_RestoreThread);
  body(threads);
}

template <class Body>
void with_cell(const std::string& kind, Body body) {
  if (kind == "lstm") return body(Lstm{});
  if (kind == "gru") return body(Gru{});
  if (kind == "rnn_tanh") return body(Plain<false>{});
  if (kind == "rnn_relu") return body(Plain<true>{});
  raise_type_error("a kernel got an unknown kind of layer");
}

// Braces evaluate from left to right, so each list below is also the order of the arguments.

template <bool InPairs>
void call_matmul(Arguments args) {
  Product product{args.rows(), args.weight(), args.view<1>(), as_result(args.rows())};
  // Panels may be padded.
  product.right =
      product.right.slice(0, {0, product.left.size[1]}).slice(1, {0, product.result.size[1]});
  const bool are_rounded =
      product.left.dtype == Dtype::bfloat16 && product.right.dtype == Dtype::bfloat16;
  product.right.rounds = InPairs || (are_rounded && (kPairsAreFaster || product.right.rounds));
  without_gil([&](Index threads) { matmul(threads, product); });
}

inline void call_pack(Arguments args) {
  const Matrix right = args.view<2>();
  const Index gates = args.index();
  const View<3> panels = args.result<3>();
  without_gil([&](Index threads) { pack(threads, right, gates, panels); });
}

inline void call_unpack(Arguments args) {
  const Weight right = args.weight();
  const Matrix result = args.result<2>();
  without_gil([&](Index threads) { unpack(threads, right, result); });
}

inline Layer read_layer(Arguments& args, const View<3>& sequence) {
  Line batch_sizes = args.view<1>();
  const State state = args.state();
  return {Steps(sequence.size[0], sequence.size[1], batch_sizes), bool(batch_sizes), state.hidden,
          state.cell, args.list(to_weight)};
}

inline void call_rnn_forward(Arguments args) {
  with_cell(args.text(), [&](auto cell) {
    LayerForward io{args.view<3>(), args.list(to_view<1>), args.result<3>()};
    const State last = args.state();
    io.last_hidden = last.hidden, io.last_cell = last.cell, io.saved = args.result<3>();
    Layer layer = read_layer(args, io.input);
    without_gil([&](Index threads) { rnn_forward<decltype(cell)>(threads, layer, io); });
  });
}

inline void call_rnn_backward(Arguments args) {
  with_cell(args.text(), [&](auto cell) {
    const View<3> saved = args.view<3>(), grad_output = args.view<3>();
    const State first = args.state();
    LayerBackward io{saved,
                     grad_output,
                     first.hidden,
                     first.cell,
                     args.list(to_result),
                     args.list(to_result),
                     args.list(to_result),
                     args.list(to_view<1>)};
    Layer layer = read_layer(args, io.grad_output);
    without_gil([&](Index threads) { rnn_backward<decltype(cell)>(threads, layer, io); });
  });
}

inline Scan read_scan(Arguments& args) {
  return {args.view<5>(), args.view<4>(), args.view<3>(), args.view<3>(), args.view<5>(),
          args.view<3>(), args.view<3>(), args.view<1>(), args.view<2>(), args.flag()};
}

inline void call_sru_forward(Arguments args) {
  Scan scan = read_scan(args);
  ScanForward io{args.result<4>(), args.result<3>(), args.result<4>()};
  without_gil([&](Index threads) { sru_forward(threads, scan, io); });
}

inline void call_sru_backward(Arguments args) {
  Scan scan = read_scan(args);
  ScanBackward io{args.view<4>(),   args.view<4>(),   args.view<3>(),   args.result<5>(),
                  args.result<4>(), args.result<5>(), args.result<3>(), args.result<4>()};
  without_gil([&](Index threads) { sru_backward(threads, scan, io); });
}

inline void call_scan(Arguments args) {
  GeneratedScan scan{*reinterpret_cast<const Program*>(args.index()), args.list(to_view<4>),
                     args.list(to_weight), args.index(), args.flag()};
  for (size_t i = 0; i < scan.operands.size(); ++i)
    if (const View<4>& operand = scan.operands[i]; scan.program.buffers[i].role == Role::output)
      prefer_huge_pages(operand.data, scan.steps * operand.stride[0] * element_size(operand.dtype));
  for (Weight& weight : scan.weights)
    weight.rounds |= kPairsAreFaster && weight.dtype == Dtype::bfloat16;
  without_gil([&](Index threads) {
    (scan.program.product_count ? scan_with_products : scan_without_products)(threads, scan);
  });
}

inline void call_prefer_huge_pages(Arguments args) {
  void* data = reinterpret_cast<void*>(args.index());
  prefer_huge_pages(data, args.index());
}

inline bool call_are_as_noted(Arguments args) {
  PyObject *version_of = args.take(), *notes = args.take(), *copies = args.take();
  return are_as_noted(version_of, notes, copies, args.take());
}

template <auto Call>
PyMethodDef method(const char* name) {
  auto* function = +[](PyObject*, PyObject* const* items, Py_ssize_t count) -> PyObject* {
    try {
      if constexpr (std::is_void_v<decltype(Call(Arguments(items, count)))>)
        return Call(Arguments(items, count)), Py_NewRef(Py_None);
      else
        return PyBool_FromLong(Call(Arguments(items, count)));
    } catch (const PythonError&) {
      return nullptr;
    } catch (const std::bad_alloc&) {
      return PyErr_NoMemory();
    }
  };
  return {name, (PyCFunction)(void (*)())function, METH_FASTCALL, nullptr};
}

inline PyObject* create_module(const char* name) {
  static PyMethodDef methods[] = {
      method<call_matmul<false>>("matmul"),
      method<call_matmul<true>>("matmul_in_pairs"),
      method<call_pack>("pack"),
      method<call_unpack>("unpack"),
      method<call_rnn_forward>("rnn_forward"),
      method<call_rnn_backward>("rnn_backward"),
      method<call_sru_forward>("sru_forward"),
      method<call_sru_backward>("sru_backward"),
      method<call_scan>("scan"),
      method<call_prefer_huge_pages>("prefer_huge_pages"),
      method<call_are_as_noted>("are_as_noted"),
      {"assert_layout", (PyCFunction)(void (*)())assert_layout, METH_FASTCALL, nullptr},
      {"uses_openmp", [](PyObject*, PyObject*) { return PyBool_FromLong(bool(pool)); }, METH_NOARGS,
       nullptr},
      {},
  };
  static PyModuleDef definition = {
      PyModuleDef_HEAD_INIT, name, nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};
  try {
    torch.load();
    Owned file(PyModule_GetFilenameObject(Owned(PyImport_ImportModule("torch._C"))));
    find_pool(PyBytes_AsString(Owned(PyUnicode_EncodeFSDefault(file))));
  } catch (const PythonError&) {
    return nullptr;
  }
  PyObject* module = PyModule_Create(&definition);
#ifdef Py_GIL_DISABLED
  // Or importing it would turn the GIL back on. Calls share only what was set up above.
  if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
  return module;
}

}  // namespace fxcast
