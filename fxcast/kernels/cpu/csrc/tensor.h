// Views of the caller's memory, and conversion between it and float32.
#pragma once

#include "vector.h"

namespace fxcast {

enum class Dtype { float32, float16, bfloat16, int64, boolean };

constexpr Index element_size(Dtype dtype) {
  constexpr Index kSizes[] = {4, 2, 2, 8, 1};
  return kSizes[static_cast<int>(dtype)];
}

// Calls `body` with a value of the C++ type of a floating dtype.
template <class Body>
FXCAST_INLINE void with_type(Dtype dtype, Body body) {
  if (dtype == Dtype::float16) return body(Float16{});
  if (dtype == Dtype::bfloat16) return body(BFloat16{});
  body(float{});
}

struct Range {
  Index start, size;
  Index end() const { return start + size; }
};

// One of `parts` nearly equal pieces of `size`, cut at multiples of `unit`. It may be empty.
inline Range split(Index size, Index parts, Index part, Index unit = 1) {
  Index units = ceil_div(size, unit);
  auto edge = [&](Index i) { return std::min(size, ceil_div(units * i, parts) * unit); };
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

  View slice(int dim, Range range) const {
    View view = *this;
    view.data += range.start * stride[dim] * element_size(dtype);
    view.size[dim] = range.size;
    return view;
  }

  View<Dims - 1> select(int dim, Index index) const {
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

FXCAST_OUT_OF_LINE void widen(const Line& line, float* to) {
  with_type(line.dtype, [&](auto type) {
    auto* from = line.as<const decltype(type)>();
    Index stride = line.stride[0];
    if (stride == 1)
      for_vectors(line.size[0], [=](Lanes at) { at.store(to, at.load(from)); });
    else
      for_vectors(line.size[0], [=](Lanes at) { at.store(to, at.load(from, stride)); });
  });
}

// `line` is contiguous, as all results are.
FXCAST_OUT_OF_LINE void narrow(const float* from, const Line& line) {
  with_type(line.dtype, [&](auto type) {
    auto* to = line.as<decltype(type)>();
    for_vectors(line.size[0], [=](Lanes at) { at.store(to, at.load(from)); });
  });
}

FXCAST_OUT_OF_LINE void accumulate(const Line& line, float* to) {
  with_type(line.dtype, [&](auto type) {
    auto* from = line.as<const decltype(type)>();
    Index stride = line.stride[0];
    for_vectors(line.size[0], [=](Lanes at) { at.store(to, at.load(to) + at.load(from, stride)); });
  });
}

constexpr Index kCacheLine = 64;

inline void prefetch(const Line& line) {
  if (line.stride[0] != 1) return;
  const Index bytes = line.size[0] * element_size(line.dtype);
  for (Index byte = -Index(uintptr_t(line.data) % kCacheLine); byte < bytes; byte += kCacheLine)
    __builtin_prefetch(line.data + byte);
  asm volatile("");  // Or g++ finds that this has no effect, and drops every call.
}

}  // namespace fxcast
