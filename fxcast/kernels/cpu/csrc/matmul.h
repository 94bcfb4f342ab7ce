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
  widen(product.left, left);
  Factor({product.right}, rows, scratch)
      .multiply(left, rows, {sums, product.widened_bias(scratch)});
  narrow(sums, product.result);
}

// A block of `right`, as floats or pairs, fills half of a 512 KiB L2. A tile of `left` stays in L1.
constexpr Index kBlockSteps = 256, kBlockColumns = 256;
// Enough rows that packing a block costs about 1% of multiplying by it.
constexpr Index kBlockRows = 1024;
// The rows of `left` that are widened together: whole cache lines, if it is transposed.
constexpr Index kStripRows = 16 * kTileRows;

inline bool is_transposed(const Matrix& left) { return left.stride[0] == 1 && left.stride[1] != 1; }

// Packs a transposed strip as `[tiles][steps][kTileRows]`, with `kTileGap` floats after each tile.
// Stores are whole vectors, whose excess the next one overwrites.
constexpr Index kTileGap = kCacheLine / sizeof(float);

template <class From, class To>
void pack_transposed(const Matrix& left, Range strip, float* to) {
  constexpr Index kSpan = round_up(kTileRows, kLanes), kAhead = 8;
  const Index rows = left.size[0], depth = left.size[1], stride = left.stride[1];
  const Index tile = ceil_div(depth, kStep<To>) * kTileRows + kTileGap;
  for (Index k = 0; k < depth; k += kStep<To>) {
    const From* from = left.as<From>() + k * stride;
    float* target = to + k / kStep<To> * kTileRows;
    auto copy = [&](Index row, Lanes at) __attribute__((always_inline)) {
      store_step((To*)(target + at.start), depth - k, 0, 0,
                 [&](Index next) { return at.load(from + next * stride + row); });
    };
    for (Index later = k + kAhead; later < std::min(k + kAhead + kStep<To>, depth); ++later)
      prefetch(slice(left.select(1, later), strip));
    Index row = strip.start;
    for (; row < strip.end() && row + kSpan <= rows; row += kTileRows, target += tile)
      for (Index i = 0; i < kSpan; i += kLanes) copy(row, {i, kLanes});
    for (; row < strip.end(); row += kTileRows, target += tile)
      for (Index i = 0; i < kSpan; i += kLanes)
        copy(row, {i, std::clamp<Index>(rows - row - i, 0, kLanes)});
  }
}

// Multiplies the rows `strip` of `left`, packing them in `room`.
template <class T>
void multiply_strip(const Matrix& left, Range strip, const Panels<T>& panels, const Sum& sum,
                    Rows room) {
  const Index depth = left.size[1], tiles = ceil_div(strip.size, kTileRows);
  if (is_transposed(left)) {
    with_type(left.dtype,
              [&](auto type) { pack_transposed<decltype(type), T>(left, strip, room.data); });
  }
  for (Index tile = 0; tile < tiles; ++tile) {
    const Index first = strip.start + tile * kTileRows;
    const Index height = std::min(kTileRows, strip.end() - first);
    if (is_transposed(left)) {
      PackedRows packed{room.data + tile * (ceil_div(depth, kStep<T>) * kTileRows + kTileGap)};
      multiply_panels(packed, height, panels, sum.from(first));
    } else {
      const Index end = first + height;
      const Matrix next = left.slice(0, {end, std::min(kTileRows, left.size[0] - end)});
      widen(left.slice(0, {first, height}), room);
      for (Index row = 0; kIsPaired<T> && row < height; ++row)
        round_to_pairs(room[row], depth, room[row]);
      multiply_panels(room, height, panels, sum.from(first), &next);
    }
  }
}

// `T` is `float` or `Paired`. It `has_neighbours` if another thread may be filling the same rows.
template <class T>
void multiply_block(const Product& product, bool has_neighbours) {
  constexpr Index kBlockDepth = kStep<T> * kBlockSteps;
  const auto [rows, columns] = product.result.size;
  const Index depth = product.left.size[1], count = ceil_div(columns, kPanel);
  const Index layers = std::max<Index>(1, ceil_div(depth, kBlockDepth));
  const bool in_place = product.result.dtype == Dtype::float32 && columns % kPanel == 0 &&
                        !(has_neighbours && layers > 1);
  Scratch scratch;
  T* packed = scratch.allocate<T>(count * panel_size<T>(kBlockDepth));
  Panel* list = scratch.allocate<Panel>(count);
  Rows room = scratch.rows(kStripRows, kBlockDepth);
  Sum sum{in_place ? Rows{product.result.as<float>(), product.result.stride[0]}
                   : scratch.rows(rows, columns),
          product.widened_bias(scratch)};
  for (Index layer = 0; layer < layers; ++layer, sum.start = sum.result) {
    Range part = split(depth, layers, layer, kPanel);
    with_type(product.right.dtype, [&](auto type) {
      pack_panels<decltype(type)>(product.right.slice(0, part), packed);
    });
    for (Index i = 0; i < count; ++i) list[i] = {packed + i * panel_size<T>(part.size), i * kPanel};
    for (Index first = 0; first < rows; first += kStripRows) {
      Range strip{first, std::min(kStripRows, rows - first)};
      multiply_strip(product.left.slice(1, part), strip, Panels<T>{list, count, part.size}, sum,
                     room);
      if (in_place || layer + 1 < layers) continue;
      narrow(sum.result.from(first), product.result.slice(0, strip));
    }
  }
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
  for_tasks(threads, wanted, down * across, [&](Index task) {
    Product part = product.part(split(rows, down, task % down, kTileRows),
                                split(columns, across, task / down, kPanel));
    if (part.result.size[0] == 0 || part.result.size[1] == 0) return;
    if (few_rows) return multiply_few_rows(part);
    const bool has_neighbours = across > 1 && down < wanted;
    (part.right.rounds ? multiply_block<Paired> : multiply_block<float>)(part, has_neighbours);
  });
}

}  // namespace fxcast
