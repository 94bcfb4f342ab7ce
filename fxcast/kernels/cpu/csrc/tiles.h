// The inner loops of a matrix product: tiles of sums that stay in registers.
#pragma once

#include "tensor.h"

namespace fxcast {

// Twelve sums, two vectors of the right operand and one of the left fit sixteen registers.
constexpr Index kTileRows = 6, kPanel = 2 * kLanes;
constexpr Index kDotRows = 4;

// A float32 left operand.
struct Left {
  const float* data;
  Index row_stride, depth_stride;

  Left(const float* data, Index row_stride, Index depth_stride)
      : data(data), row_stride(row_stride), depth_stride(depth_stride) {}
  Left(Rows rows) : Left(rows.data, rows.stride, 1) {}

  Left from(Index row, Index depth = 0) const {
    return {data + row * row_stride + depth * depth_stride, row_stride, depth_stride};
  }
};

// A right operand as panels of `kPanel` adjacent columns.
template <class T>
struct Panels {
  const T* data;
  Index count, depth, panel_stride, depth_stride;
  Index ahead;  // From each element that is read to one worth prefetching.

  Panels slice(Range range) const {
    return {
        data + range.start * panel_stride, range.size, depth, panel_stride, depth_stride, ahead};
  }
};

// Where a product goes: `result = start + product`. `start` may be null, or `result` itself.
struct Sum {
  Rows result, start;

  Sum from(Index row, Index column = 0) const {
    return {result.from(row, column), start.from(row, column)};
  }
};

// Calls `body` with `value`, from 1 to `Most`, as a compile-time constant.
template <Index Most, class Body>
FXCAST_INLINE void with_constant(Index value, Body body) {
  if (value == Most) return body(std::integral_constant<Index, Most>{});
  if constexpr (Most > 1) with_constant<Most - 1>(value, body);
}

// `Height` rows times all the panels, `Width` at a time. The rows of `upcoming` are prefetched
// a few to a panel, so that the wait for them overlaps the arithmetic.
template <Index Height, Index Width, class T>
__attribute__((noinline)) void panel_tiles(const Left& left, const Panels<T>& right, Sum sum,
                                           const Matrix* upcoming) {
  constexpr Index kVectors = 2 * Width;
  // One row is bound by its loads, and the hardware foresees packed panels: 7% faster without.
  const bool prefetches = Height > 1 || right.depth_stride != kPanel;
  for (Index panel = 0; panel < right.count; panel += Width) {
    for (Index row = panel; upcoming && row < upcoming->size[0]; row += right.count)
      prefetch((*upcoming)[row]);
    Sum tile = sum.from(0, panel * kPanel);
    Vector sums[Height][kVectors];
    FXCAST_UNROLL
    for (Index row = 0; row < Height; ++row) {
      __builtin_prefetch(tile.result[row] + kPanel - 1);
      FXCAST_UNROLL
      for (Index v = 0; v < kVectors; ++v) sums[row][v] = Vector{};
    }
    const float* factors = left.data;
    const T* weights = right.data + panel * right.panel_stride;
#pragma GCC unroll 2
    for (Index k = 0; k < right.depth; ++k) {
      Vector columns[kVectors];
      FXCAST_UNROLL
      for (Index v = 0; v < kVectors; ++v) {
        const T* from = weights + v / 2 * right.panel_stride + v % 2 * kLanes;
        if (v % 2 == 0 && prefetches) __builtin_prefetch(from + right.ahead);
        columns[v] = load(from);
      }
      FXCAST_UNROLL
      for (Index row = 0; row < Height; ++row) {
        Vector factor = splat(factors[row * left.row_stride]);
        FXCAST_UNROLL
        for (Index v = 0; v < kVectors; ++v) sums[row][v] += factor * columns[v];
      }
      factors += left.depth_stride;
      weights += right.depth_stride;
    }
    FXCAST_UNROLL
    for (Index row = 0; row < Height; ++row) {
      FXCAST_UNROLL
      for (Index v = 0; v < kVectors; ++v) {
        if (tile.start.data) sums[row][v] += load(tile.start[row] + v * kLanes);
        store(tile.result[row] + v * kLanes, sums[row][v]);
      }
    }
  }
}

// How many panels a tile takes, so that it has enough independent sums to hide their latency.
constexpr Index tile_width(Index rows) { return rows == 1 ? 4 : rows == 2 ? 2 : 1; }

// Up to `kTileRows` rows times all the panels.
template <class T>
void multiply_panels(const Left& left, Index rows, const Panels<T>& right, const Sum& sum,
                     const Matrix* upcoming = nullptr) {
  with_constant<kTileRows>(rows, [&](auto height) {
    constexpr Index kHeight = decltype(height)::value, kWidth = tile_width(kHeight);
    Index whole = right.count / kWidth * kWidth;
    if (whole) panel_tiles<kHeight, kWidth>(left, right.slice({0, whole}), sum, upcoming);
    if (whole < right.count)
      panel_tiles<kHeight, 1>(left, right.slice({whole, right.count - whole}),
                              sum.from(0, whole * kPanel), nullptr);
  });
}

// `Height` rows times columns that are contiguous along the depth, which is at least `kLanes`.
template <Index Height, class T>
__attribute__((noinline)) void dot_tiles(Rows left, const Matrix& right, Sum sum) {
  constexpr Index kWidth = Height > 2 ? 3 : 4;
  const Index depth = right.size[0], count = right.size[1], whole = depth / kLanes * kLanes;
  Mask is_new;  // The last vector overlaps the one before it.
  for (Index lane = 0; lane < kLanes; ++lane) is_new[lane] = -(depth - kLanes + lane >= whole);

  for (Index first = 0; first < count; first += kWidth) {
    const T* columns[kWidth];
    Vector sums[Height][round_up(kWidth, 4)] = {};
    FXCAST_UNROLL
    for (Index i = 0; i < kWidth; ++i)
      columns[i] = right.as<T>() + std::min(first + i, count - 1) * right.stride[1];
    auto add = [&](Index k, auto keep) __attribute__((always_inline)) {
      Vector weights[kWidth];
      FXCAST_UNROLL
      for (Index i = 0; i < kWidth; ++i) weights[i] = keep(load(columns[i] + k));
      FXCAST_UNROLL
      for (Index row = 0; row < Height; ++row) {
        Vector factors = keep(load(left[row] + k));
        FXCAST_UNROLL
        for (Index i = 0; i < kWidth; ++i) sums[row][i] += factors * weights[i];
      }
    };
    // The next tile's columns are prefetched as one stream, which memory serves best.
    const T* next = columns[0] + kWidth * right.stride[1];
#pragma GCC unroll 2
    for (Index k = 0; k < whole; k += kLanes, next += kWidth * kLanes) {
      FXCAST_UNROLL
      for (Index i = 0; i < kWidth * kLanes; i += kCacheLine / sizeof(T))
        __builtin_prefetch(next + i);
      add(k, [](Vector all) { return all; });
    }
    if (whole < depth)
      add(depth - kLanes, [&](Vector some) { return (Vector)((Mask)some & is_new); });

    Sum tile = sum.from(0, first);
    FXCAST_UNROLL
    for (Index row = 0; row < Height; ++row) {
      FXCAST_UNROLL
      for (Index i = 0; i < kWidth; i += 4) {
        Four totals = sum_each(sums[row][i], sums[row][i + 1], sums[row][i + 2], sums[row][i + 3]);
        FXCAST_UNROLL
        for (Index j = i; j < i + 4; ++j) {
          if (j < kWidth && first + j < count)
            tile.result[row][j] = totals[j - i] + (tile.start.data ? tile.start[row][j] : 0);
        }
      }
    }
  }
}

}  // namespace fxcast
