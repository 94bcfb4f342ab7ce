// Tiles for a few rows times a weight that does not lie as `Panels`, and would cost more to pack.
#pragma once

#include "tiles.h"

namespace fxcast {

constexpr Index kDotRows = 4;

// `Height` rows times columns that are contiguous along the depth, which fills a vector or more.
//
// The columns are cut into `Width` runs, and tile `t` takes column `t` of each. Memory serves a few
// long streams about a fifth faster than it serves one.
template <Index Height, Index Width, class T>
FXCAST_OUT_OF_LINE void dot_tiles(Rows left, const Weight& right, Range tiles, Sum sum) {
  using Values = decltype(load(std::declval<const T*>()));
  // The depth counts steps, so that it is that of the left operand.
  constexpr Index kAhead = (kIsWide ? 2048 : 384) / sizeof(T),
                  kLine = kCacheLine / sizeof(T) / kStep<T>;
  const Index depth = right.size[0] / kStep<T>, count = right.size[1];
  const Index whole = depth / kLanes * kLanes;
  const Index run = ceil_div(count, Width);
  Mask is_new;  // The last vector overlaps the one before it.
  for (Index lane = 0; lane < kLanes; ++lane) is_new[lane] = -(depth - kLanes + lane >= whole);

  for (Index tile = tiles.start; tile < tiles.end(); ++tile) {
    const T* columns[Width];
    Vector sums[Height][4] = {};
    FXCAST_UNROLL
    for (Index i = 0; i < Width; ++i)
      columns[i] = right.at<T>(0, 0) + std::min(i * run + tile, count - 1) * right.stride[1];
    auto add = [&](Index k, auto keep) __attribute__((always_inline)) {
      Values weights[Width];
      FXCAST_UNROLL
      for (Index i = 0; i < Width; ++i) weights[i] = held(keep(load(columns[i] + kStep<T> * k)));
      FXCAST_UNROLL
      for (Index row = 0; row < Height; ++row) {
        const Values factors = held(keep((Values)load(left[row] + k)));
        FXCAST_UNROLL
        for (Index i = 0; i < Width; ++i)
          sums[row][i] = multiply_add(factors, weights[i], sums[row][i]);
      }
    };
    auto all = [](Values lanes) { return lanes; };
    Index k = 0;
    for (; k + kLine <= whole; k += kLine) {
      FXCAST_UNROLL
      for (Index i = 0; i < Width; ++i) __builtin_prefetch(columns[i] + kStep<T> * k + kAhead);
      FXCAST_UNROLL
      for (Index i = 0; i < kLine; i += kLanes) add(k + i, all);
    }
    for (; k < whole; k += kLanes) add(k, all);
    if (whole < depth)
      add(depth - kLanes, [&](Values some) { return (Values)((Mask)some & is_new); });

    FXCAST_UNROLL
    for (Index row = 0; row < Height; ++row) {
      Four totals = sum_each(sums[row][0], sums[row][1], sums[row][2], sums[row][3]);
      FXCAST_UNROLL
      for (Index i = 0; i < Width; ++i) {
        if (Index column = i * run + tile; column < count)
          sum.result[row][column] = totals[i] + (sum.start.data ? sum.start[row][column] : 0);
      }
    }
  }
}

// Float32 rows, which may not be rounded, times panels of pairs. As in `dot_tiles`, the panels are
// cut into runs. Each row after the first finds a tile's panels in the cache.
FXCAST_OUT_OF_LINE void unpaired_tiles(Rows left, Index rows, const Weight& right, Sum sum) {
  constexpr Index kWidth = kIsWide ? 4 : 2, kVectors = kPanel / kLanes;
  constexpr Index kAhead = 2048 / sizeof(Paired);
  const Index depth = right.size[0], count = ceil_div(right.size[1], kPanel);
  const Index run = ceil_div(count, kWidth);
  for (Index tile = 0; tile < run; ++tile)
    for (Index row = 0; row < rows; ++row) {
      auto column = [&](Index i) { return std::min(i * run + tile, count - 1) * kPanel; };
      const Paired* panels[kWidth];
      for (Index i = 0; i < kWidth; ++i) panels[i] = right.at<Paired>(0, column(i));
      Vector sums[2][kWidth * kVectors] = {};
      auto add = [&](Index k, Index second) __attribute__((always_inline)) {
        FXCAST_UNROLL
        for (Index v = 0; v < kWidth * kVectors; ++v) {
          const Paired* pairs = panels[v / kVectors] + k * kPanel + v % kVectors * 2 * kLanes;
          if (!second) __builtin_prefetch(pairs + kAhead);
          sums[second][v] += splat(left[row][k + second]) * load_crosswise(pairs, second);
        }
      };
      for (Index k = 0; k + 1 < depth; k += 2) add(k, 0), add(k, 1);
      if (depth % 2) add(depth - 1, 0);
      FXCAST_UNROLL
      for (Index v = 0; v < kWidth * kVectors; ++v) {
        if (v / kVectors * run + tile >= count) break;
        const Sum own = sum.from(row, column(v / kVectors) + v % kVectors * kLanes);
        const Vector start = own.start.data ? load(own.start.data) : Vector{};
        store(own.result.data, sums[0][v] + sums[1][v] + start);
      }
    }
}

// `Height` rows times panels that are packed along the depth, as backward reads a forward's weight.
template <Index Height, class T>
FXCAST_OUT_OF_LINE void crosswise_tiles(Rows left, const Weight& right, Sum sum) {
  constexpr Index kWidth = Height == 1 ? 8 : 4, kAhead = 256 / sizeof(T);
  const Index depth = right.size[0], count = right.size[1], whole = depth / kPanel * kPanel;
  float last[Height][kPanel] = {};
  for (Index row = 0; row < Height; ++row)
    std::copy(left[row] + whole, left[row] + depth, last[row]);

  for (Index first = 0; first < count; first += kWidth) {
    const T* columns[kWidth / kStep<T>];
    Vector sums[Height][kWidth] = {};
    FXCAST_UNROLL
    for (Index i = 0; i < kWidth; i += kStep<T>)
      columns[i / kStep<T>] =
          right.at<T>(0, std::min(first + i, (count - 1) / kStep<T> * kStep<T>));
    auto add = [&](Rows from, Index offset, auto keep) __attribute__((always_inline)) {
      Vector factors[Height];
      FXCAST_UNROLL
      for (Index row = 0; row < Height; ++row) factors[row] = load(from[row]);
      FXCAST_UNROLL
      for (Index i = 0; i < kWidth; ++i) {
        const Vector weights = keep(load_crosswise(columns[i / kStep<T>] + offset, i % kStep<T>));
        FXCAST_UNROLL
        for (Index row = 0; row < Height; ++row) sums[row][i] += factors[row] * weights;
      }
    };
    for (Index k = 0, offset = 0; k < whole; k += kPanel, offset += right.jump[0]) {
      FXCAST_UNROLL
      for (Index i = 0; i < kWidth; i += 2)
        __builtin_prefetch(columns[i / kStep<T>] + offset + kAhead);
      FXCAST_UNROLL
      for (Index i = 0; i < kPanel; i += kLanes)
        add({left.data + k + i, left.stride}, offset + kStep<T> * i,
            [](Vector all) { return all; });
    }
    for (Index k = whole; k < depth; k += kLanes) {
      Mask is_inside;  // A slice of a weight has other values, perhaps NaN, for padding.
      for (Index lane = 0; lane < kLanes; ++lane) is_inside[lane] = -(k + lane < depth);
      add({last[0] + k - whole, kPanel}, right.offset(0, k),
          [&](Vector some) { return (Vector)((Mask)some & is_inside); });
    }

    FXCAST_UNROLL
    for (Index row = 0; row < Height; ++row) {
      FXCAST_UNROLL
      for (Index i = 0; i < kWidth; i += 4) {
        const Vector* four = sums[row] + i;
        Four totals = sum_each(four[0], four[1], four[2], four[3]), start{};
        if (sum.start.data) std::memcpy(&start, sum.start[row] + first + i, sizeof start);
        totals += start;
        std::memcpy(sum.result[row] + first + i, &totals, sizeof totals);
      }
    }
  }
}

}  // namespace fxcast
