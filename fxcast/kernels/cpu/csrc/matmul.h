// result = left @ right + bias, for any mix of dtypes and strides, summed in float32: how threads
// share it.
#pragma once

#include "blocks.h"
#include "threads.h"

namespace fxcast {

// Whether it is like a narrow weight's gradient: the result is one block, and small beside the
// operands. A forward's rows are left out, so that its bits do not depend on the threads.
inline bool is_deep(const Product& product, Index threads) {
  const auto [rows, columns] = product.result.size;
  return is_transposed(product.left) && rows <= kBlockRows && columns <= kBlockColumns &&
         product.left.size[1] >= 2 * threads * std::max({rows, columns, kBlockSteps / 2});
}

// Whether the product's transpose packs as quickly, and has fewer idle lanes in its panels.
inline bool prefers_transpose(const Product& product) {
  const auto [rows, columns] = product.result.size;
  return product.right.is_strided() && product.right.stride[1] == 1 && rows <= kBlockColumns &&
         1.1 * round_up(rows, kPanel) * columns < round_up(columns, kPanel) * rows;
}

// Each thread takes a part of the depth. With a part of the result, each would pack the whole of
// one operand, and read a few cache lines from every row of the other.
inline void multiply_deep(Index threads, Index wanted, const Product& product) {
  const bool swaps = prefers_transpose(product);
  const Matrix left = swaps ? transposed(product.right.as_matrix()) : product.left;
  Weight right = swaps ? transposed(product.left) : product.right;
  right.rounds = product.right.rounds;
  const Index rows = left.size[0], columns = right.size[1];
  Scratch scratch;
  const Rows parts = scratch.rows(wanted * rows, columns);
  auto part = [&](Index i) { return as_matrix(parts.from(i * rows), rows, columns); };
  for_tasks(threads, wanted, wanted, [&](Index task) {
    const Range depth = split(left.size[1], wanted, task, kPanel);
    multiply_block({left.slice(1, depth), right.slice(0, depth), {}, part(task)});
  });
  const Index adders = useful_threads(wanted, 1.0 * wanted * rows * columns);
  for_tasks(threads, adders, adders, [&](Index task) {
    const Range own = split(rows, adders, task);
    for (Index i = 1; i < wanted; ++i) accumulate(part(i).slice(0, own), parts.from(own.start));
  });
  const Rows total = swaps ? scratch.rows(columns, rows) : parts;
  if (swaps) widen(transposed(part(0)), total);
  if (const Rows bias = product.widened_bias(scratch); bias.data)
    accumulate(as_matrix(bias, product.result.size[0], product.result.size[1]), total);
  narrow(total, product.result);
}

inline void matmul(Index threads, const Product& product) {
  const Index rows = product.result.size[0], columns = product.result.size[1];
  if (rows == 0 || columns == 0) return;
  const Index wanted = useful_threads(threads, 1.0 * rows * columns * (product.left.size[1] + 1));
  // Beyond this, widening each block of panels once costs next to nothing, and spares the tiles.
  constexpr Index kMostFewRows = 240;
  // Pairs need no widening, so they are read in place by any number of rows, a few at a time.
  const bool few_rows = (rows <= kMostFewRows || product.right.lies_in_pairs(0)) &&
                        choose_reading(product.right, rows) != Reading::repacked;
  if (!few_rows && is_deep(product, wanted)) return multiply_deep(threads, wanted, product);
  // Few rows of this many sums stay in cache while the weight streams by.
  constexpr Index kFewRowsColumns = 2048;
  Index down = ceil_div(rows, few_rows ? kMostFewRows : kBlockRows);
  Index across = ceil_div(columns, few_rows ? kFewRowsColumns : kBlockColumns);
  // Threads that fill parts of one row take its cache lines from each other, as their prefetchers
  // run past the ends. Where the cores share no L3, as on an EPYC, that makes it 25% slower.
  constexpr Index kLeastOwnRows = 192;
  if (!few_rows && rows >= wanted * kLeastOwnRows) down = round_up(down, wanted);
  // Cut the longer side until the threads get equal shares, or so many that it does not matter.
  while (down * across % wanted && down * across < 8 * wanted) {
    if (!few_rows && rows / down > columns / across)
      ++down;
    else
      ++across;
  }
  // Whole tiles, unless that would leave the threads unequal shares.
  constexpr Index kTileColumns = tile_width(kTileRows) * kPanel;
  const Index unit = few_rows || columns < 4 * kTileColumns * across ? kPanel : kTileColumns;
  for_tasks(threads, wanted, down * across, [&](Index task) {
    Product part = product.part(split(rows, down, task % down, kTileRows),
                                split(columns, across, task / down, unit));
    if (part.result.size[0] == 0 || part.result.size[1] == 0) return;
    if (few_rows) return multiply_few_rows(part);
    multiply_block(part, across > 1 && down < wanted);
  });
}

}  // namespace fxcast
