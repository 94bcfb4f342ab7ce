// The inner loops of a matrix product: tiles of sums that stay in registers.
#pragma once

#include "shuffles.h"
#include "upcoming.h"
#include "weight.h"

namespace fxcast {

// Twelve sums, two vectors of the right operand and one of the left fit sixteen registers. AVX-512
// has 32, which fit 24 sums, six vectors of the left operand and one of the right.
constexpr Index kTileRows = 6;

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

}  // namespace fxcast
