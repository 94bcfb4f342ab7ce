// The inner loops of a matrix product: tiles of sums that stay in registers.
#pragma once

#include "shuffles.h"
#include "upcoming.h"
#include "weight.h"

namespace fxcast {

// Twelve sums, two vectors of the right operand and one of the left fit sixteen registers. AVX-512
// has 32, which fit 24 sums, six vectors of the left operand and one of the right.
constexpr Index kTileRows = 6;
constexpr Index kDotRows = 4;

// Each layout of an operand is a type, so that the inner loop has its strides as constants.

// A left operand as `[steps][kGroupRows]` floats, or pairs. The other kind is `Rows`. On AVX-512
// several tiles share a group, so that it is packed in whole vectors.
constexpr Index kGroupRows = kIsWide ? 8 * kTileRows : kTileRows;

struct PackedRows {
  const float* data;
};

FXCAST_INLINE const float* element(Rows left, Index row, Index step) { return left[row] + step; }
FXCAST_INLINE const float* element(PackedRows left, Index row, Index step) {
  return left.data + step * kGroupRows + row;
}

// Where a panel lies, and the first column of its sums.
struct Panel {
  const void* data;
  Index column;
};

// A right operand as a list of panels, in the order in which they are multiplied.
template <class T>
struct Panels {
  using Element = T;
  static constexpr bool kIsPacked = true;
  const Panel* list;
  Index count, depth;
  bool is_far = false;  // Whether they may come from beyond L2.
  Index gates = 1;      // That take turns in the list.

  const T* start(Index panel) const { return static_cast<const T*>(list[panel].data); }
  Index column(Index panel) const { return list[panel].column; }
  Index stride() const { return kStep<T> * kPanel; }
  Index ahead() const { return 2048 / sizeof(T); }  // To an element that is worth prefetching.
  Panels slice(Range range) const { return {list + range.start, range.size, depth, is_far, gates}; }
};

// A right operand as `[depth][columns]`, of which the next `depth` rows will be read next.
template <class T>
struct Strip {
  using Element = T;
  static constexpr bool kIsPacked = false, is_far = true;
  static constexpr Index gates = 1;
  const T* data;
  Index first, count, depth, row_stride;

  const T* start(Index panel) const { return data + column(panel); }
  Index column(Index panel) const { return (first + panel) * kPanel; }
  Index stride() const { return row_stride; }
  Index ahead() const { return depth * row_stride; }
  Strip slice(Range range) const {
    return {data, first + range.start, range.size, depth, row_stride};
  }
};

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

// Hides the next row's address from g++, which would keep that of each row on the stack.
FXCAST_INLINE float* stepped(float* line, Index stride) {
  line += stride;
  asm("" : "+r"(line));
  return line;
}

// How many panels a tile takes, so that it has enough independent sums to hide their latency.
constexpr Index tile_width(Index rows) {
  if (kIsWide) return 4;
  return rows == 1 ? 4 : rows <= 3 ? 2 : 1;
}

// One row of AVX-512 has too few even so, and keeps several for each column, which the steps add to
// in turn. More panels would be more streams to load.
constexpr Index tile_parts(Index rows) { return kIsWide && rows == 1 ? 4 : 1; }

FXCAST_INLINE Upcoming::Run take(Upcoming* upcoming, Index steps) {
  return upcoming ? upcoming->take(steps) : Upcoming::Run{};
}

// For steps that are too short to take another instruction.
FXCAST_INLINE void prefetch_at_once(Upcoming* upcoming, Index steps) {
  for (Upcoming::Run run; (run = take(upcoming, steps)).steps; steps -= run.steps)
    prefetch(run.data, run.steps * upcoming->step_bytes());
}

template <Index Parts, class Body>
FXCAST_INLINE void for_steps_in_turn(Index steps, Body body) {
  Index step = 0;
  for (; step + Parts <= steps; step += Parts) {
    FXCAST_UNROLL
    for (Index part = 0; part < Parts; ++part) body(step + part, part);
  }
  for (; step < steps; ++step) body(step, 0);
}

template <class Body>
FXCAST_INLINE void for_steps_prefetching(Index steps, Upcoming* upcoming, Body body) {
  for (Index step = 0; step < steps;) {
    // With nothing left to ask for, one line over and over costs less than a second loop.
    const Upcoming::Run run = take(upcoming, steps - step);
    const char* next = run.steps ? run.data : reinterpret_cast<const char*>(&kElementSizes);
    const Index end = run.steps ? step + run.steps : steps;
    const Index advance = run.steps ? upcoming->step_bytes() : 0;
    for (; step < end; ++step, next += advance) __builtin_prefetch(next), body(step, 0);
  }
}

// Calls `body(step, part)` for each step of a tile, and asks for as much of `upcoming`. One row is
// bound by its loads, and has none to spare.
template <Index Height, class Body>
FXCAST_INLINE void for_steps(Index steps, Upcoming* upcoming, Body body) {
  if constexpr (!kIsWide) {
    if (Height > 1) prefetch_at_once(upcoming, steps);
    _Pragma("GCC unroll 4") for (Index step = 0; step < steps; ++step) body(step, 0);
  } else if constexpr (Height == 1) {
    for_steps_in_turn<tile_parts(Height)>(steps, body);
  } else {
    for_steps_prefetching(steps, upcoming, body);
  }
}

// `Height` rows times all the panels, `Width` at a time.
template <Index Height, Index Width, class Left, class Right>
FXCAST_OUT_OF_LINE void panel_tiles(Left left, const Right& all, Range panels, const Sum& into,
                                    Upcoming* upcoming) {
  using T = typename Right::Element;
  const Right right = all.slice(panels);
  // Field by field, for the reason that `View::slice` gives.
  const Sum sum{{into.result.data, into.result.stride}, {into.start.data, into.start.stride}};
  constexpr Index kTileColumns = std::min(kPanel, 2 * kLanes);
  constexpr Index kPerPanel = kTileColumns / kLanes, kVectors = kPerPanel * Width;
  // If the left values stay in registers, the right operand's widenings lie apart. Side by side
  // they cost a bare tile 3-4% on Zen 5, but a low tile of a strip does better to load it early.
  constexpr bool kHoldsLeft = kIsWide ? Right::kIsPacked || Height > 3 : Height == 3;
  // How many vectors of the right operand are in registers at once.
  constexpr Index kHeld = kHoldsLeft ? 1 : kIsWide ? kVectors : kPerPanel;
  // Prefetching from L2 costs Zen 5 3-7%. On Zen 3 it pays, unless one row is bound by its loads.
  const bool prefetches = kIsWide ? right.is_far : Height > 1 || !Right::kIsPacked;
  constexpr Index kParts = tile_parts(Height);
  static_assert(kParts == 1 || Height == 1, "the parts of a sum take the places of rows");
  // Short vectors take a panel in several passes.
  constexpr Index kPasses = kPanel / kTileColumns;
  const Index steps = ceil_div(right.depth, kStep<T>);
  for (Index pass = 0, passes = right.count / Width * kPasses; pass < passes; ++pass) {
    const Index panel = pass / kPasses * Width, lane = pass % kPasses * kTileColumns;
    auto column = [&](Index v) {
      return right.column(panel + v / kPerPanel) + lane + v % kPerPanel * kLanes;
    };
    const T* starts[Width];
    FXCAST_UNROLL
    for (Index i = 0; i < Width; ++i) starts[i] = right.start(panel + i) + kStep<T> * lane;
    Vector sums[Height * kParts][kVectors] = {};
    // Asking for the 24 sums of AVX-512 costs 1-4%, so there the far ones come with `upcoming`.
    if constexpr (!kIsWide) {
      FXCAST_UNROLL
      for (Index row = 0; row < Height; ++row) {
        FXCAST_UNROLL
        for (Index v = 0; v < kVectors; v += kPerPanel)
          __builtin_prefetch(sum.result[row] + column(v) + kTileColumns - 1);
      }
    }
    auto add = [&](Index step, Index part) __attribute__((always_inline)) {
      const bool is_new_line =
          !Right::kIsPacked || part * right.stride() * sizeof(T) % kCacheLine == 0;
      FXCAST_UNROLL
      for (Index i = 0; i < Width; ++i)
        if (__builtin_expect(prefetches, !kIsWide) && is_new_line)
          __builtin_prefetch(starts[i] + step * right.stride() + right.ahead());
      FXCAST_UNROLL
      for (Index first = 0; first < kVectors; first += kHeld) {
        decltype(load(starts[0])) weights[kHeld];
        FXCAST_UNROLL
        for (Index i = 0, v = first; i < kHeld; ++i, ++v) {
          const T* from = starts[v / kPerPanel] + step * right.stride();
          weights[i] = load(from + v % kPerPanel * kStep<T> * kLanes);
          if (Height > 1) weights[i] = held(weights[i]);
        }
        FXCAST_UNROLL
        for (Index row = 0; row < Height; ++row) {
          const auto factor = broadcast<T>(element(left, row, step));
          FXCAST_UNROLL
          for (Index i = 0; i < kHeld; ++i)
            sums[row + part][first + i] =
                multiply_add(factor, weights[i], sums[row + part][first + i]);
        }
      }
    };
    for_steps<Height>(steps, Right::kIsPacked ? upcoming : nullptr, add);
    FXCAST_UNROLL
    for (Index i = kVectors; i < kParts * kVectors; ++i)
      sums[0][i % kVectors] += sums[i / kVectors][i % kVectors];
    auto for_sums = [&](Rows rows, auto body) __attribute__((always_inline)) {
      FXCAST_UNROLL
      for (Index v = 0; v < kVectors; v += kPerPanel) {
        float* line = rows.data + column(v);
        FXCAST_UNROLL
        for (Index row = 0; row < Height; ++row, line = stepped(line, rows.stride)) {
          FXCAST_UNROLL
          for (Index i = 0; i < kPerPanel; ++i) body(line + i * kLanes, sums[row][v + i]);
        }
      }
    };
    if (sum.start.data) for_sums(sum.start, [](float* at, Vector& own) { own += load(at); });
    for_sums(sum.result, [](float* at, Vector own) { store(at, own); });
  }
}

// Up to `kTileRows` rows times all the panels.
template <class Left, class Right>
void multiply_panels(Left left, Index rows, const Right& right, const Sum& sum,
                     Upcoming* upcoming = nullptr) {
  with_constant<kTileRows>(rows, [&](auto height) {
    constexpr Index kHeight = decltype(height)::value;
    // Each shape of tile costs compile time, so the rare operands get few of them. Packed rows fall
    // short only in the last tile of a large product.
    constexpr bool kIsLast = std::is_same_v<Left, PackedRows> && kHeight < kTileRows;
    constexpr Index kWidth = kIsLast ? 1 : tile_width(kHeight);
    auto tiles = [&](auto width, Range panels) {
      if (panels.size)
        panel_tiles<kHeight, decltype(width)::value>(left, right, panels, sum, upcoming);
    };
    auto remainder = [&](Range panels) {
      if constexpr (Right::kIsPacked)
        with_constant<kWidth>(panels.size, [&](auto width) { tiles(width, panels); });
      else
        tiles(std::integral_constant<Index, 1>{}, panels);
    };
    // One row is bound by its loads, so it reads each gate of a GRU as one stream.
    if constexpr (kIsWide && kHeight == 1 && kWidth > 3 && Right::kIsPacked)
      if (right.gates == 3) return tiles(std::integral_constant<Index, 3>{}, {0, right.count});
    // A narrow tile waits for its own sums, so five panels run faster as 3 + 2 than as 4 + 1.
    const Index rest = right.count % kWidth;
    const bool lends = Right::kIsPacked && right.count > kWidth && rest && 2 * rest < kWidth;
    const Index whole = right.count - rest - lends * kWidth, early = lends * (kWidth + rest) / 2;
    tiles(std::integral_constant<Index, kWidth>{}, {0, whole});
    remainder({whole, early});
    remainder({whole + early, right.count - whole - early});
  });
}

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
