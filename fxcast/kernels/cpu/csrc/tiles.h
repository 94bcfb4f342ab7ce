// The inner loops of a matrix product: tiles of sums that stay in registers.
#pragma once

#include "weight.h"

namespace fxcast {

// Twelve sums, two vectors of the right operand and one of the left fit sixteen registers. AVX-512
// has 32, which fit 24 sums and four vectors of the right operand.
constexpr Index kTileRows = 6;
constexpr Index kDotRows = 4;

// Each layout of an operand is a type, so that the inner loop has its strides as constants.

// A float32 left operand as `[depth][kTileRows]`. The other kind is `Rows`.
struct PackedRows {
  const float* data;
};

FXCAST_INLINE float element(Rows left, Index row, Index k) { return left[row][k]; }
FXCAST_INLINE float element(PackedRows left, Index row, Index k) {
  return left.data[k * kTileRows + row];
}

// A right operand as `count` panels that start `jump` apart.
template <class T>
struct Panels {
  static constexpr bool kIsPacked = true;
  const T* data;
  Index count, depth, jump;

  const T* at(Index panel, Index k) const { return data + panel * jump + k * kPanel; }
  Index ahead() const { return 2048 / sizeof(T); }  // To an element that is worth prefetching.
};

// A right operand as `[depth][columns]`, of which the next `depth` rows will be read next.
template <class T>
struct Strip {
  static constexpr bool kIsPacked = false;
  const T* data;
  Index count, depth, stride;

  const T* at(Index panel, Index k) const { return data + panel * kPanel + k * stride; }
  Index ahead() const { return depth * stride; }
};

template <class Right>
Right slice_panels(Right right, Range range) {
  right.data = right.at(range.start, 0);
  right.count = range.size;
  return right;
}

// Where a product goes: `result = start + product`. `start` may be null, or `result` itself.
struct Sum {
  Rows result, start;

  Sum from(Index row, Index column = 0) const {
    return {result.from(row, column), start.from(row, column)};
  }
};

// Calls `body` with `value`, from 1 to `Most`, as a compile-time constant; or with 0, not at all.
template <Index Most, class Body>
FXCAST_INLINE void with_constant(Index value, Body body) {
  if (value == Most) return body(std::integral_constant<Index, Most>{});
  if constexpr (Most > 1) with_constant<Most - 1>(value, body);
}

// Tiles of one or two rows are bound by widening the weights, which wide vectors slow on Zen 4.
constexpr bool is_wide(Index rows) { return kWideLanes > kLanes && rows > 2; }

// `Height` rows times all the panels, `Width` at a time. The rows of `upcoming` are prefetched
// a few to a panel, so that the wait for them overlaps the arithmetic.
template <Index Height, Index Width, class Left, class Right>
__attribute__((noinline)) void panel_tiles(Left left, Right right, Sum sum,
                                           const Matrix* upcoming) {
  using V = std::conditional_t<is_wide(Height), Wide, Vector>;
  constexpr Index kStep = sizeof(V) / sizeof(float), kTileColumns = std::min(kPanel, 2 * kStep);
  constexpr Index kPerPanel = kTileColumns / kStep, kVectors = kPerPanel * Width;
  // How many vectors of the right operand are in registers at once.
  constexpr Index kHeld = is_wide(Height) ? kVectors : kPerPanel;
  // One row is bound by its loads, and the hardware foresees packed panels.
  constexpr bool kPrefetches = Height > 1 || !Right::kIsPacked;
  // Short vectors take a panel in several passes.
  constexpr Index kPasses = kPanel / kTileColumns;
  auto column = [](Index v) { return v / kPerPanel * kPanel + v % kPerPanel * kStep; };
  for (Index pass = 0, passes = right.count / Width * kPasses; pass < passes; ++pass) {
    const Index panel = pass / kPasses * Width, lane = pass % kPasses * kTileColumns;
    for (Index row = pass; upcoming && row < upcoming->size[0]; row += passes)
      prefetch((*upcoming)[row]);
    Sum tile = sum.from(0, panel * kPanel + lane);
    V sums[Height][kVectors];
    FXCAST_UNROLL
    for (Index row = 0; row < Height; ++row) {
      FXCAST_UNROLL
      for (Index v = 0; v < kVectors; ++v) {
        if (v % kPerPanel == 0) __builtin_prefetch(tile.result[row] + column(v) + kTileColumns - 1);
        sums[row][v] = V{};
      }
    }
#pragma GCC unroll 4
    for (Index k = 0; k < right.depth; ++k) {
      FXCAST_UNROLL
      for (Index first = 0; first < kVectors; first += kHeld) {
        V weights[kHeld];
        FXCAST_UNROLL
        for (Index i = 0, v = first; i < kHeld; ++i, ++v) {
          const auto* from = right.at(panel + v / kPerPanel, k) + lane + v % kPerPanel * kStep;
          if (kPrefetches && v % kPerPanel == 0) __builtin_prefetch(from + right.ahead());
          weights[i] = load_as<V>(from);
        }
        FXCAST_UNROLL
        for (Index row = 0; row < Height; ++row) {
          const float factor = element(left, row, k);
          FXCAST_UNROLL
          for (Index i = 0; i < kHeld; ++i) sums[row][first + i] += factor * weights[i];
        }
      }
    }
    FXCAST_UNROLL
    for (Index row = 0; row < Height; ++row) {
      FXCAST_UNROLL
      for (Index v = 0; v < kVectors; ++v) {
        if (tile.start.data) sums[row][v] += load_as<V>(tile.start[row] + column(v));
        store(tile.result[row] + column(v), sums[row][v]);
      }
    }
  }
}

// How many panels a tile takes, so that it has enough independent sums to hide their latency.
constexpr Index tile_width(Index rows) {
  if (is_wide(rows)) return rows <= 4 ? 2 : 4;
  return rows == 1 ? 4 : rows == 2 ? 2 : 1;
}

// Up to `kTileRows` rows times all the panels.
template <class Left, class Right>
void multiply_panels(Left left, Index rows, const Right& right, const Sum& sum,
                     const Matrix* upcoming = nullptr) {
  with_constant<kTileRows>(rows, [&](auto height) {
    constexpr Index kHeight = decltype(height)::value, kWidth = tile_width(kHeight);
    auto one_tile = [&](Range panels) {
      with_constant<kWidth>(panels.size, [&](auto width) {
        panel_tiles<kHeight, decltype(width)::value>(left, slice_panels(right, panels),
                                                     sum.from(0, panels.start * kPanel), nullptr);
      });
    };
    // A lone panel of one row waits for its own sums, so five run faster as 3 + 2 than as 4 + 1.
    const Index lent = kHeight == 1 && right.count > kWidth && right.count % kWidth == 1;
    const Index whole = (right.count / kWidth - lent) * kWidth, early = lent * (kWidth - 1);
    if (whole) panel_tiles<kHeight, kWidth>(left, slice_panels(right, {0, whole}), sum, upcoming);
    one_tile({whole, early});
    one_tile({whole + early, right.count - whole - early});
  });
}

// `Height` rows times columns that are contiguous along the depth, which is at least `kLanes`.
//
// The columns are cut into `Width` runs, and tile `t` takes column `t` of each. Memory serves a few
// long streams about a fifth faster than it serves one.
template <Index Height, Index Width, class T>
__attribute__((noinline)) void dot_tiles(Rows left, const Weight& right, Range tiles, Sum sum) {
  constexpr Index kAhead = 384 / sizeof(T), kLine = kCacheLine / sizeof(T);
  const Index depth = right.size[0], count = right.size[1], whole = depth / kLanes * kLanes;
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
      Vector weights[Width];
      FXCAST_UNROLL
      for (Index i = 0; i < Width; ++i) weights[i] = keep(load(columns[i] + k));
      FXCAST_UNROLL
      for (Index row = 0; row < Height; ++row) {
        Vector factors = keep(load(left[row] + k));
        FXCAST_UNROLL
        for (Index i = 0; i < Width; ++i) sums[row][i] += factors * weights[i];
      }
    };
    auto all = [](Vector lanes) { return lanes; };
    Index k = 0;
    for (; k + kLine <= whole; k += kLine) {
      FXCAST_UNROLL
      for (Index i = 0; i < Width; ++i) __builtin_prefetch(columns[i] + k + kAhead);
      FXCAST_UNROLL
      for (Index i = 0; i < kLine; i += kLanes) add(k + i, all);
    }
    for (; k < whole; k += kLanes) add(k, all);
    if (whole < depth)
      add(depth - kLanes, [&](Vector some) { return (Vector)((Mask)some & is_new); });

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

// `Height` rows times panels that are packed along the depth, as backward reads a forward's weight.
template <Index Height, class T>
__attribute__((noinline)) void crosswise_tiles(Rows left, const Weight& right, Sum sum) {
  constexpr Index kWidth = 4, kAhead = 256 / sizeof(T);
  const Index depth = right.size[0], count = right.size[1], whole = depth / kPanel * kPanel;
  float last[Height][kPanel] = {};
  for (Index row = 0; row < Height; ++row)
    std::copy(left[row] + whole, left[row] + depth, last[row]);

  for (Index first = 0; first < count; first += kWidth) {
    const T* columns[kWidth];
    Vector sums[Height][kWidth] = {};
    FXCAST_UNROLL
    for (Index i = 0; i < kWidth; ++i) columns[i] = right.at<T>(0, std::min(first + i, count - 1));
    auto add = [&](Rows from, Index offset, auto keep) __attribute__((always_inline)) {
      Vector factors[Height];
      FXCAST_UNROLL
      for (Index row = 0; row < Height; ++row) factors[row] = load(from[row]);
      FXCAST_UNROLL
      for (Index i = 0; i < kWidth; ++i) {
        const Vector weights = keep(load(columns[i] + offset));
        FXCAST_UNROLL
        for (Index row = 0; row < Height; ++row) sums[row][i] += factors[row] * weights;
      }
    };
    for (Index k = 0, offset = 0; k < whole; k += kPanel, offset += right.jump[0]) {
      __builtin_prefetch(columns[0] + offset + kAhead);
      __builtin_prefetch(columns[kWidth / 2] + offset + kAhead);
      FXCAST_UNROLL
      for (Index i = 0; i < kPanel; i += kLanes)
        add({left.data + k + i, left.stride}, offset + i, [](Vector all) { return all; });
    }
    for (Index k = whole; k < depth; k += kLanes) {
      Mask is_inside;  // A slice of a weight has other values, perhaps NaN, for padding.
      for (Index lane = 0; lane < kLanes; ++lane) is_inside[lane] = -(k + lane < depth);
      add({last[0] + k - whole, kPanel}, right.offset(0, k),
          [&](Vector some) { return (Vector)((Mask)some & is_inside); });
    }

    FXCAST_UNROLL
    for (Index row = 0; row < Height; ++row) {
      Four totals = sum_each(sums[row][0], sums[row][1], sums[row][2], sums[row][3]), start{};
      if (sum.start.data) std::memcpy(&start, sum.start[row] + first, sizeof start);
      totals += start;
      std::memcpy(sum.result[row] + first, &totals, sizeof totals);
    }
  }
}

}  // namespace fxcast
