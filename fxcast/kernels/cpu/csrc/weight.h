// The right operand of a product, as it lies in memory.
#pragma once

#include "pairs.h"
#include "tensor.h"

namespace fxcast {

// `WIDTH` in formats/panels.py. A panel is `[depth][kPanel]`, or in pairs `[depth / 2][kPanel][2]`.
constexpr Index kPanel = 16;

// A matrix whose sides are cut into runs, so that it may be strided or packed.
struct Weight {
  char* data = nullptr;
  Dtype dtype = Dtype::float32;
  Index size[2] = {};
  Index stride[2] = {}, jump[2] = {};  // Within a run, and from one run to the next.
  bool is_packed[2] = {};              // Each run along this side is whole and contiguous.
  bool is_paired[2] = {};              // The runs along this side have 2 values, not `kPanel`.
  bool rounds = false;                 // Its products may round both operands to bfloat16.

  Weight() = default;

  Weight(const Matrix& matrix) : data(matrix.data), dtype(matrix.dtype) {
    for (int dim : {0, 1}) {
      size[dim] = matrix.size[dim];
      stride[dim] = matrix.stride[dim];
      jump[dim] = kPanel * stride[dim];
    }
  }

  // From `[runs, rows, runs, columns]`. A side has one run, or runs of `kPanel` or of 2.
  explicit Weight(const View<4>& runs) : data(runs.data), dtype(runs.dtype) {
    for (int dim : {0, 1}) {
      const Index count = runs.size[2 * dim], length = runs.size[2 * dim + 1];
      size[dim] = count * length;
      stride[dim] = runs.stride[2 * dim + 1];
      jump[dim] = count > 1 ? runs.stride[2 * dim] : kPanel * stride[dim];
      is_packed[dim] = length == kPanel && stride[dim] == 1;
      is_paired[dim] = length == 2 && count > 1;
    }
    rounds = has_pairs() && dtype == Dtype::bfloat16;
  }

  Index offset(int dim, size_t index) const {
    if (is_paired[dim]) return index / 2 * jump[dim] + index % 2 * stride[dim];
    return index / kPanel * jump[dim] + index % kPanel * stride[dim];
  }

  template <class T>
  const T* at(Index row, Index column) const {
    return reinterpret_cast<const T*>(data) + offset(0, row) + offset(1, column);
  }

  // Unless the weight is strided, `range` starts where a run does, or is empty.
  Weight slice(int dim, Range range) const {
    Weight part = *this;
    if (range.size) part.data += offset(dim, range.start) * element_size(dtype);
    part.size[dim] = range.size;
    return part;
  }

  bool is_strided() const { return jump[0] == kPanel * stride[0] && jump[1] == kPanel * stride[1]; }
  Matrix as_matrix() const { return {data, dtype, {size[0], size[1]}, {stride[0], stride[1]}}; }
  bool has_pairs() const { return is_paired[0] || is_paired[1]; }

  // Whether it lies as panels of bfloat16 pairs, whose depth is the side `dim`.
  bool lies_in_pairs(int dim) const {
    return dtype == Dtype::bfloat16 && is_paired[dim] && !is_paired[1 - dim] && stride[dim] == 1 &&
           stride[1 - dim] == 2 && jump[dim] == 2 * kPanel;
  }
};

inline Weight transposed(Weight weight) {
  for (Index* sides : {weight.size, weight.stride, weight.jump}) std::swap(sides[0], sides[1]);
  for (bool* sides : {weight.is_packed, weight.is_paired}) std::swap(sides[0], sides[1]);
  return weight;
}

// Lanes along the depth of column `i`, in a weight that was packed for its transpose. `first` is in
// column 0.
template <class T>
FXCAST_INLINE Vector load_crosswise(const T* first, Index i) {
  if constexpr (kIsPaired<T>) {
    const Bits pairs = load(first + i / 2 * 2 * kPanel);
    return i % 2 ? second_of(pairs) : first_of(pairs);
  } else {
    return load(first + i * kPanel);
  }
}

}  // namespace fxcast
