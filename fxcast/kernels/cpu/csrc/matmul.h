// result = left @ right + bias, for any mix of dtypes and strides, summed in float32.
#pragma once

#include "factor.h"
#include "threads.h"

namespace fxcast {

struct Product {
  Matrix left;
  Weight right;
  Line bias;
  Matrix result;

  Product part(Range rows, Range columns) const {
    return {left.slice(0, rows), right.slice(1, columns), slice(bias, columns),
            result.slice(0, rows).slice(1, columns)};
  }

  Rows widened_bias(Scratch& scratch) const {
    if (!bias) return {};
    Rows rows{scratch.zeros(round_up(bias.size[0], kPanel)), 0};
    widen(bias, rows[0]);
    return rows;
  }
};

// With few rows the time goes to reading `right`, so it is read once, where it lies.
inline void multiply_few_rows(const Product& product) {
  const auto [rows, depth] = product.left.size;
  Scratch scratch;
  Rows left = scratch.rows(rows, depth), sums = scratch.rows(rows, product.result.size[1]);
  for (Index row = 0; row < rows; ++row) widen(product.left[row], left[row]);
  Factor(product.right, rows, scratch).multiply(left, rows, {sums, product.widened_bias(scratch)});
  for (Index row = 0; row < rows; ++row) narrow(sums[row], product.result[row]);
}

// A float32 block of `right` fills half of a 512 KiB L2, and a tile of `left` stays in L1.
constexpr Index kBlockDepth = 256, kBlockColumns = 256;
// Enough rows that packing a block costs about 1% of multiplying by it.
constexpr Index kBlockRows = 1024;
// The rows of `left` that are widened together: whole cache lines, if it is transposed.
constexpr Index kStripRows = 16 * kTileRows;

inline bool is_transposed(const Matrix& left) { return left.stride[0] == 1 && left.stride[1] != 1; }

// Widens a transposed strip to `[tiles][depth][kTileRows]`, with `kTileGap` floats after each tile.
// Stores are whole vectors, whose excess the next one overwrites.
constexpr Index kTileGap = kCacheLine / sizeof(float);

template <class T>
void pack_transposed(const Matrix& left, Range strip, float* to) {
  constexpr Index kSpan = round_up(kTileRows, kLanes);
  const Index rows = left.size[0], depth = left.size[1], tile = depth * kTileRows + kTileGap;
  for (Index k = 0; k < depth; ++k) {
    const T* from = left.as<T>() + k * left.stride[1];
    float* target = to + k * kTileRows;
    Index row = strip.start;
    for (; row < strip.end() && row + kSpan <= rows; row += kTileRows, target += tile)
      for (Index i = 0; i < kSpan; i += kLanes) store(target + i, load(from + row + i));
    for (; row < strip.end(); row += kTileRows, target += tile)
      for (Index i = 0; i < kSpan; i += kLanes)
        store(target + i, Lanes{i, std::min(kLanes, rows - row - i)}.load(from + row));
  }
}

// Multiplies the rows `strip` of `left`, widening them in `room`, and prefetches those that follow.
inline void multiply_strip(const Matrix& left, Range strip, const Panels<float>& panels,
                           const Sum& sum, Rows room) {
  const Index depth = left.size[1], tiles = ceil_div(strip.size, kTileRows);
  auto rows_from = [&](Index first, Index most) {
    return left.slice(0, {first, std::min(most, left.size[0] - first)});
  };
  if (is_transposed(left)) {
    with_type(left.dtype,
              [&](auto type) { pack_transposed<decltype(type)>(left, strip, room.data); });
  }
  for (Index tile = 0; tile < tiles; ++tile) {
    const Index first = strip.start + tile * kTileRows;
    const Index height = std::min(kTileRows, strip.end() - first);
    if (is_transposed(left)) {
      Matrix next =
          transposed(rows_from(strip.end(), kStripRows)).slice(0, split(depth, tiles, tile));
      PackedRows packed{room.data + tile * (depth * kTileRows + kTileGap)};
      multiply_panels(packed, height, panels, sum.from(first), &next);
    } else {
      Matrix next = rows_from(first + height, kTileRows);
      for (Index row = 0; row < height; ++row) widen(left[first + row], room[row]);
      multiply_panels(room, height, panels, sum.from(first), &next);
    }
  }
}

inline void multiply_block(const Product& product) {
  const auto [rows, columns] = product.result.size;
  const Index depth = product.left.size[1];
  const Index layers = std::max<Index>(1, ceil_div(depth, kBlockDepth));
  const bool in_place = product.result.dtype == Dtype::float32 && columns % kPanel == 0;
  Scratch scratch;
  float* packed = scratch.allocate(kBlockDepth * round_up(columns, kPanel));
  Rows room = scratch.rows(kStripRows, kBlockDepth);
  Sum sum{in_place ? Rows{product.result.as<float>(), product.result.stride[0]}
                   : scratch.rows(rows, columns),
          product.widened_bias(scratch)};
  for (Index layer = 0; layer < layers; ++layer, sum.start = sum.result) {
    Range part = split(depth, layers, layer, kPanel);
    with_type(product.right.dtype, [&](auto type) {
      pack_panels<decltype(type)>(product.right.slice(0, part), packed);
    });
    for (Index first = 0; first < rows; first += kStripRows) {
      Range strip{first, std::min(kStripRows, rows - first)};
      multiply_strip(product.left.slice(1, part), strip, packed_panels(packed, part.size, columns),
                     sum, room);
      if (in_place || layer + 1 < layers) continue;
      for (Index row = first; row < strip.end(); ++row)
        narrow(sum.result[row], product.result[row]);
    }
  }
}

inline void matmul(Index threads, const Product& product) {
  const Index rows = product.result.size[0], columns = product.result.size[1];
  if (rows == 0 || columns == 0) return;
  const Index wanted = useful_threads(threads, 1.0 * rows * columns * (product.left.size[1] + 1));
  // Beyond this, widening each block of panels once costs next to nothing, and spares the tiles.
  constexpr Index kMostFewRows = 240;
  const bool few_rows =
      rows <= kMostFewRows && choose_reading(product.right, rows) != Reading::repacked;
  // Few rows of this many sums stay in cache while the weight streams by.
  constexpr Index kFewRowsColumns = 2048;
  Index down = ceil_div(rows, kBlockRows);
  Index across = ceil_div(columns, few_rows ? kFewRowsColumns : kBlockColumns);
  // Cut the longer side until the threads get equal shares, or so many that it does not matter.
  while (down * across % wanted && down * across < 8 * wanted) {
    if (!few_rows && rows / down > columns / across)
      ++down;
    else
      ++across;
  }
  for_tasks(threads, wanted, down * across, [&](Index task) {
    Product part = product.part(split(rows, down, task / across, kTileRows),
                                split(columns, across, task % across, kPanel));
    if (part.result.size[0] == 0 || part.result.size[1] == 0) return;
    few_rows ? multiply_few_rows(part) : multiply_block(part);
  });
}

}  // namespace fxcast
