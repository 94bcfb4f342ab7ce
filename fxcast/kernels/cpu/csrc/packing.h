// Copying a weight into panels, and out of them.
#pragma once

#include "shuffles.h"
#include "threads.h"
#include "weight.h"

namespace fxcast {

// The elements from one panel to the next.
template <class T>
constexpr Index panel_size(Index depth) {
  return round_up(depth, kStep<T>) * kPanel;
}

// Stores `row(k)` at `lane` of row `k` of a panel, and in pairs the next row with it.
template <class To, class Row>
FXCAST_INLINE void store_step(To* panel, Index depth, Index k, Index lane, Row row) {
  if constexpr (kIsPaired<To>)
    store(panel + k * kPanel + 2 * lane, pair_up(row(k), k + 1 < depth ? row(k + 1) : Vector{}));
  else
    store(panel + k * kPanel + lane, row(k));
}

// Fills the panel at `column` from a weight that is contiguous along its depth, or along its pairs.
template <class From, class To>
void transpose_panel(const Weight& right, Index column, To* panel) {
  const Index stride = kIsPaired<From> ? kPanel : right.stride[1], ahead = right.offset(1, kPanel);
  // The hardware foresees long rows, and asking for them too takes a fifth longer.
  const bool prefetches = !right.is_strided() || right.size[0] * sizeof(From) < 2048;
  for (Index lane = 0; lane < kPanel; lane += kLanes) {
    const From* first = right.at<From>(0, column + lane);
    for_vectors(right.size[0], [=](Lanes at) {
      const From* from = first + right.offset(0, at.start);
      Vector square[kLanes];
      FXCAST_UNROLL
      for (Index i = 0; i < kLanes; ++i) {
        if (prefetches) __builtin_prefetch(from + i * stride + ahead);
        if constexpr (kIsPaired<From>)
          square[i] = load_crosswise(from, i);
        else
          square[i] = Lanes{0, at.count}.load(from + i * stride);
      }
      transpose(square);
      FXCAST_UNROLL
      for (Index i = 0; i < kLanes; i += kStep<To>) {
        if (i >= at.count) break;
        store_step(panel + at.start * kPanel, at.count, i, lane,
                   [&](Index k) { return square[k]; });
      }
    });
  }
}

// Fills the panel at `column` from one of pairs.
template <class To>
void split_panel(const Weight& right, Index column, To* panel) {
  const Paired* pairs = right.at<Paired>(0, column);
  for (Index k = 0; k < right.size[0]; k += kStep<To>)
    for (Index lane = 0; lane < kPanel; lane += kLanes)
      store_step(panel, right.size[0], k, lane,
                 [&](Index row) { return load_crosswise(pairs + 2 * lane, row); });
}

// Fills the first `count` panels from a weight that is contiguous along its columns.
template <class From, class To>
void copy_panels(const Weight right, Index count, To* to) {
  // As many rows at a time as let both the reads and the writes run along cache lines.
  const Index depth = right.size[0], rows = right.is_packed[1] ? depth : 8;
  const Index ahead = (right.is_packed[1] ? 32 : rows) * right.stride[0];
  for (Index first = 0; first < depth; first += rows)
    for (Index panel = 0; panel < count; ++panel)
      for (Index k = first; k < std::min(first + rows, depth); k += kStep<To>) {
        FXCAST_UNROLL
        for (Index lane = 0; lane < kPanel; lane += kLanes)
          store_step(to + panel * panel_size<To>(depth), depth, k, lane, [&](Index row) {
            const From* from = right.at<From>(row, panel * kPanel);
            if (lane == 0) __builtin_prefetch(from + ahead);
            return load(from + lane);
          });
      }
}

// Fills the panel at `column` from any weight, with zeros after its last column.
template <class From, class To>
void gather_panel(const Weight& right, Index column, To* panel) {
  const Index depth = right.size[0], count = std::min(kPanel, right.size[1] - column);
  Index offsets[kPanel];
  for (Index i = 0; i < count; ++i) offsets[i] = right.offset(1, i);
  // A vector that is loaded right after its lanes were stored would wait for them.
  constexpr Index kRows = 16;
  From rows[kRows][kPanel] = {};
  for (Index first = 0; first < depth; first += kRows) {
    const Index height = std::min(kRows, depth - first);
    for (Index k = 0; k < height; ++k) {
      const From* from = right.at<From>(first + k, column);
      for (Index i = 0; i < count; ++i) rows[k][i] = from[offsets[i]];
    }
    for (Index k = 0; k < height; k += kStep<To>)
      for (Index lane = 0; lane < kPanel; lane += kLanes)
        store_step(panel + first * kPanel, height, k, lane,
                   [&](Index row) { return load(rows[row] + lane); });
  }
}

// Copies `right[depth, columns]` to panels that lie end to end, padded with zeros.
template <class From, class To>
FXCAST_OUT_OF_LINE void pack_panels(const Weight& right, To* to) {
  const Index columns = right.size[1], size = panel_size<To>(right.size[0]);
  Index done = 0;
  auto fill = [&](Index count, void (*fill_panel)(const Weight&, Index, To*)) {
    for (; done < count; ++done) fill_panel(right, done * kPanel, to + done * size);
  };
  if (right.has_pairs()) {
    if (right.lies_in_pairs(0)) fill(columns / kPanel, split_panel<To>);
    if (right.lies_in_pairs(1)) fill(columns / kPanel, transpose_panel<Paired, To>);
  } else if (right.stride[1] == 1) {
    copy_panels<From>(right, done = columns / kPanel, to);
  } else if (right.stride[0] == 1) {
    fill(columns / kPanel, transpose_panel<From, To>);
  }
  fill(ceil_div(columns, kPanel), gather_panel<From, To>);
}

// Rounds and packs `right` in one pass. Its columns are `gates` equal parts, each padded. A row of
// `panels` has `kPanel` values, or as many pairs.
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
    const Weight columns = right.slice(1, {gate * units + part.start, part.size});
    const Matrix first = panels[gate * ceil_div(units, kPanel) + part.start / kPanel];
    with_type(right.dtype, [&](auto from) {
      using From = decltype(from);
      if (panels.size[2] == 2 * kPanel) return pack_panels<From>(columns, first.as<Paired>());
      with_type(panels.dtype,
                [&](auto to) { pack_panels<From>(columns, first.as<decltype(to)>()); });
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
