// Views of the caller's memory, and conversion between it and float32.
#pragma once

#include "vector.h"

namespace fxcast {

enum class Dtype { float32, float16, bfloat16, int64, boolean };

constexpr Index kElementSizes[] = {4, 2, 2, 8, 1};
constexpr Index element_size(Dtype dtype) { return kElementSizes[static_cast<int>(dtype)]; }

// Calls `body` with a value of the C++ type of a floating dtype.
template <class Body>
FXCAST_INLINE void with_type(Dtype dtype, Body body) {
  if (dtype == Dtype::float16) return body(Float16{});
  if (dtype == Dtype::bfloat16) return body(BFloat16{});
  body(float{});
}

// One of `parts` nearly equal pieces of `size`, cut at multiples of `unit`. It may be empty.
// The last piece has the most units, since its last one may be short.
inline Range split(Index size, Index parts, Index part, Index unit = 1) {
  Index units = ceil_div(size, unit);
  auto edge = [&](Index i) { return std::min(size, units * i / parts * unit); };
  return {edge(part), edge(part + 1) - edge(part)};
}

template <int Dims>
struct View {
  char* data = nullptr;
  Dtype dtype = Dtype::float32;
  Index size[Dims] = {}, stride[Dims] = {};

  // An operand that was not given is like one with no elements.
  explicit operator bool() const { return data; }

  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data);
  }

  // Field by field, to stay in registers. g++ copies a whole view in wide loads, which stall on
  // the narrow stores that have just made it.
  FXCAST_INLINE View slice(int dim, Range range) const {
    View view{data + range.start * stride[dim] * element_size(dtype), dtype};
    for (int i = 0; i < Dims; ++i) {
      view.size[i] = i == dim ? range.size : size[i];
      view.stride[i] = stride[i];
    }
    return view;
  }

  FXCAST_INLINE View<Dims - 1> select(int dim, Index index) const {
    View<Dims - 1> view{data + index * stride[dim] * element_size(dtype), dtype};
    for (int i = 0; i < Dims - 1; ++i) {
      view.size[i] = size[i + (i >= dim)];
      view.stride[i] = stride[i + (i >= dim)];
    }
    return view;
  }

  View<Dims - 1> operator[](Index index) const { return select(0, index); }
};

using Line = View<1>;
using Matrix = View<2>;

inline Line slice(const Line& line, Range range) { return line.slice(0, range); }

inline Matrix transposed(const Matrix& m) {
  return {m.data, m.dtype, {m.size[1], m.size[0]}, {m.stride[1], m.stride[0]}};
}

// Contiguous float32 rows. A stride of zero repeats one row.
struct Rows {
  float* data = nullptr;
  Index stride = 0;

  float* operator[](Index row) const { return data + row * stride; }
  Rows from(Index row, Index column = 0) const {
    return {data ? data + row * stride + column : nullptr, stride};
  }
};

// Calls `body(at, line, own)` for each vector of each row: `line` of `matrix`, and `own` of `rows`.
// If a lane may be done twice, a ragged end is a whole vector that overlaps the one before it.
template <bool MayRepeat, class Body>
FXCAST_INLINE void for_lines(const Matrix& matrix, Rows rows, Body body) {
  with_type(matrix.dtype, [&](auto type) {
    const Index count = matrix.size[0], size = matrix.size[1], stride = matrix.stride[0];
    auto* line = matrix.as<decltype(type)>();
    for (Index row = 0; row < count; ++row, line += stride) {
      Index start = 0;
      for (; start + kLanes <= size; start += kLanes) body(Lanes{start, kLanes}, line, rows[row]);
      if (start == size) continue;
      if (MayRepeat && start)
        body(Lanes{size - kLanes, kLanes}, line, rows[row]);
      else
        body(Lanes{start, size - start}, line, rows[row]);
    }
  });
}

// Here and below, the source and the target share no memory.
FXCAST_OUT_OF_LINE void widen(const Matrix& matrix, Rows to) {
  if (const Index stride = matrix.stride[1]; stride != 1)
    for_lines<false>(matrix, to, [=](Lanes at, auto* line, float* own) {
      at.store(own, at.load(line, stride));
    });
  else
    for_lines<true>(matrix, to,
                    [](Lanes at, auto* line, float* own) { at.store(own, at.load(line)); });
}

// The rows of `matrix` are contiguous, as those of all results are.
FXCAST_OUT_OF_LINE void narrow(Rows from, const Matrix& matrix) {
  for_lines<true>(matrix, from,
                  [](Lanes at, auto* line, float* own) { at.store(line, at.load(own)); });
}

FXCAST_OUT_OF_LINE void accumulate(const Matrix& matrix, Rows to) {
  for_lines<false>(matrix, to, [stride = matrix.stride[1]](Lanes at, auto* line, float* own) {
    at.store(own, at.load(own) + at.load(line, stride));
  });
}

inline Matrix as_row(const Line& line) {
  return {line.data, line.dtype, {1, line.size[0]}, {0, line.stride[0]}};
}

inline void widen(const Line& line, float* to) { widen(as_row(line), {to}); }
inline void narrow(float* from, const Line& line) { narrow({from}, as_row(line)); }

inline Rows rows_of(const Matrix& matrix) { return {matrix.as<float>(), matrix.stride[0]}; }

inline Matrix as_matrix(Rows all, Index rows, Index columns) {
  return {reinterpret_cast<char*>(all.data), Dtype::float32, {rows, columns}, {all.stride, 1}};
}

inline void copy(Rows from, Index rows, Index columns, Rows to) {
  narrow(from, as_matrix(to, rows, columns));
}

constexpr Index kCacheLine = 64;

template <int Writes = 0>
void prefetch(const void* data, Index bytes) {
  for (Index byte = -Index(uintptr_t(data) % kCacheLine); byte < bytes; byte += kCacheLine)
    __builtin_prefetch(static_cast<const char*>(data) + byte, Writes);
  asm volatile("");  // Or g++ finds that this has no effect, and drops every call.
}

template <int Writes>
FXCAST_OUT_OF_LINE void prefetch(const Matrix& rows) {
  const Index bytes = rows.size[1] * element_size(rows.dtype);
  for (Index row = 0; row < rows.size[0]; ++row) prefetch<Writes>(rows[row].data, bytes);
}

inline void prefetch(const Line& line) {
  if (line.stride[0] == 1) prefetch(line.data, line.size[0] * element_size(line.dtype));
}

}  // namespace fxcast
