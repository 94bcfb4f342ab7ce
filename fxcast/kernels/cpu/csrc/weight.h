// The right operand of a product, as it lies in memory, and how it is packed.
#pragma once

#include "tensor.h"
#include "threads.h"

namespace fxcast {

// `WIDTH` in kernels/reference/panels.py. A panel is `[depth][kPanel]`.
constexpr Index kPanel = 16;

// A matrix whose sides are cut into runs of `kPanel`, so that it may be strided or packed.
struct Weight {
  char* data = nullptr;
  Dtype dtype = Dtype::float32;
  Index size[2] = {};
  Index stride[2] = {}, jump[2] = {};  // Within a run, and from one run to the next.
  bool is_packed[2] = {};              // Each run along this side is whole and contiguous.

  Weight() = default;

  Weight(const Matrix& matrix) : data(matrix.data), dtype(matrix.dtype) {
    for (int dim : {0, 1}) {
      size[dim] = matrix.size[dim];
      stride[dim] = matrix.stride[dim];
      jump[dim] = kPanel * stride[dim];
    }
  }

  // From `[runs, rows, runs, columns]`. A side has one run, or runs of `kPanel`.
  explicit Weight(const View<4>& runs) : data(runs.data), dtype(runs.dtype) {
    for (int dim : {0, 1}) {
      const Index count = runs.size[2 * dim], length = runs.size[2 * dim + 1];
      size[dim] = count * length;
      stride[dim] = runs.stride[2 * dim + 1];
      jump[dim] = count > 1 ? runs.stride[2 * dim] : kPanel * stride[dim];
      is_packed[dim] = length == kPanel && stride[dim] == 1;
    }
  }

  Index offset(int dim, Index index) const {
    return size_t(index) / kPanel * jump[dim] + size_t(index) % kPanel * stride[dim];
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
};

inline Weight transposed(Weight weight) {
  for (Index* pair : {weight.size, weight.stride, weight.jump}) std::swap(pair[0], pair[1]);
  std::swap(weight.is_packed[0], weight.is_packed[1]);
  return weight;
}

// Fills the panel at `column` from a weight that is contiguous along its depth.
template <class From, class To>
void transpose_panel(const Weight& right, Index column, To* panel) {
  const Index stride = right.stride[1], ahead = right.jump[1];
  // The hardware foresees long rows, and asking for them too takes a fifth longer.
  const bool prefetches = right.is_packed[0] || right.size[0] * sizeof(From) < 2048;
  for (Index lane = 0; lane < kPanel; lane += kLanes) {
    const From* first = right.at<From>(0, column + lane);
    for_vectors(right.size[0], [=](Lanes at) {
      const From* from = first + right.offset(0, at.start);
      Vector square[kLanes];
      FXCAST_UNROLL
      for (Index i = 0; i < kLanes; ++i) {
        if (prefetches) __builtin_prefetch(from + i * stride + ahead);
        square[i] = Lanes{0, at.count}.load(from + i * stride);
      }
      transpose(square);
      FXCAST_UNROLL
      for (Index i = 0; i < kLanes; ++i)
        if (i < at.count) store(panel + (at.start + i) * kPanel + lane, square[i]);
    });
  }
}

// Fills the first `count` panels from a weight that is contiguous along its columns.
template <class From, class To>
void copy_panels(const Weight& right, Index count, To* to) {
  // As many rows at a time as let both the reads and the writes run along cache lines.
  const Index depth = right.size[0], rows = right.is_packed[1] ? depth : 8;
  const Index ahead = (right.is_packed[1] ? 32 : rows) * right.stride[0];
  for (Index first = 0; first < depth; first += rows)
    for (Index panel = 0; panel < count; ++panel)
      for (Index k = first; k < std::min(first + rows, depth); ++k) {
        const From* from = right.at<From>(k, panel * kPanel);
        __builtin_prefetch(from + ahead);
        FXCAST_UNROLL
        for (Index lane = 0; lane < kPanel; lane += kLanes)
          store(to + (panel * depth + k) * kPanel + lane, load(from + lane));
      }
}

// Copies `right[depth, columns]` to `[panels][depth][kPanel]`, with zeros after the last column.
template <class From, class To>
void pack_panels(const Weight& right, To* to) {
  const auto [depth, columns] = right.size;
  Index whole = columns / kPanel;
  if (right.stride[1] == 1) {
    copy_panels<From>(right, whole, to);
  } else if (right.stride[0] == 1) {
    for (Index column = 0; column < whole * kPanel; column += kPanel)
      transpose_panel<From>(right, column, to + column * depth);
  } else {
    whole = 0;
  }
  for (Index column = whole * kPanel; column < round_up(columns, kPanel); column += kLanes) {
    const Lanes inside{0, std::clamp<Index>(columns - column, 0, kLanes)};
    To* target = to + column / kPanel * depth * kPanel + column % kPanel;
    for (Index k = 0; k < depth; ++k)
      store(target + k * kPanel, inside.load(right.at<From>(k, column), right.stride[1]));
  }
}

// Rounds and packs `right` in one pass. Its columns are `gates` equal parts, each padded.
inline void pack(Index threads, const Weight& right, Index gates, const View<3>& panels) {
  // Enough columns that a task reads whole pages of a weight that lies as [depth][columns].
  constexpr Index kTaskColumns = 1024;
  const Index units = right.size[1] / gates;
  if (right.size[0] == 0 || units == 0) return;
  const Index wanted = useful_threads(threads, 1.0 * right.size[0] * right.size[1]);
  const Index parts = round_up(ceil_div(units, kTaskColumns), wanted);
  for_tasks(threads, wanted, gates * parts, [&](Index task) {
    const Index gate = task / parts;
    const Range part = split(units, parts, task % parts, kPanel);
    const Matrix first = panels[gate * ceil_div(units, kPanel) + part.start / kPanel];
    with_type(right.dtype, [&](auto from) {
      with_type(panels.dtype, [&](auto to) {
        pack_panels<decltype(from)>(right.slice(1, {gate * units + part.start, part.size}),
                                    first.as<decltype(to)>());
      });
    });
  });
}

// Fills a float32 `result` from panels of columns.
inline void unpack(Index threads, const Weight& right, const Matrix& result) {
  constexpr Index kTaskRows = 32;
  const Index depth = result.size[0], columns = result.size[1], tasks = ceil_div(depth, kTaskRows);
  for_tasks(threads, useful_threads(threads, depth * columns), tasks, [&](Index task) {
    const Range rows = split(depth, tasks, task);
    with_type(right.dtype, [&](auto type) {
      for (Index first = 0; first < columns; first += kPanel)
        for (Index k = rows.start; k < rows.end(); ++k)
          for_vectors(std::min(kPanel, columns - first), [&](Lanes at) {
            at.store(result[k].as<float>() + first,
                     at.load(right.at<decltype(type)>(k, first), right.stride[1]));
          });
    });
  });
}

}  // namespace fxcast
