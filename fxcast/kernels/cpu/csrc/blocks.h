// One thread's part of a product, read in place or cut into blocks that fit the caches.
#pragma once

#include "factor.h"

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
  const auto [rows, columns] = product.result.size;
  Scratch scratch;
  const Rows sums = scratch.rows(rows, columns);
  Factor({product.right}, rows, scratch)
      .multiply(product.left, {sums, product.widened_bias(scratch)});
  narrow(sums, product.result);
}

// A block of `right`, as floats or pairs, leaves room in L2 for the strips that pass by. A CPU with
// AVX-512 has 1 MiB or more, and others may have half that.
constexpr Index kBlockSteps = 256, kBlockColumns = kIsWide ? 704 : 256;
// Enough rows that packing a block costs about 1% of multiplying by it.
constexpr Index kBlockRows = 1024;
// The rows of `left` that are packed together: whole cache lines, if it is transposed.
constexpr Index kStripRows = 16 * kTileRows;

inline bool is_transposed(const Matrix& left) { return left.stride[0] == 1 && left.stride[1] != 1; }

// The floats from one group of `PackedRows` to the next. Stores are whole vectors, whose excess the
// next one overwrites, so a cache line follows each group.
template <class T>
constexpr Index group_size(Index depth) {
  return ceil_div(depth, kStep<T>) * kGroupRows + kCacheLine / sizeof(float);
}

template <class From, class To>
void pack_transposed(const Matrix& left, Range strip, float* to) {
  constexpr Index kSpan = round_up(kGroupRows, kLanes), kAhead = 8;
  const Index rows = left.size[0], depth = left.size[1], stride = left.stride[1];
  const Index group = group_size<To>(depth);
  for (Index k = 0; k < depth; k += kStep<To>) {
    const From* from = left.as<From>() + k * stride;
    float* target = to + k / kStep<To> * kGroupRows;
    auto copy = [&](Index row, Lanes at) __attribute__((always_inline)) {
      store_step((To*)(target + at.start), depth - k, 0, 0,
                 [&](Index next) { return at.load(from + next * stride + row); });
    };
    for (Index later = k + kAhead; later < std::min(k + kAhead + kStep<To>, depth); ++later)
      prefetch(slice(left.select(1, later), strip));
    Index row = strip.start;
    for (; row < strip.end() && row + kSpan <= rows; row += kGroupRows, target += group)
      for (Index i = 0; i < kSpan; i += kLanes) copy(row, {i, kLanes});
    for (; row < strip.end(); row += kGroupRows, target += group)
      for (Index i = 0; i < kSpan; i += kLanes)
        copy(row, {i, std::clamp<Index>(rows - row - i, 0, kLanes)});
  }
}

// Multiplies the rows `strip` of `left`, packing them in `room`.
template <class T>
void multiply_strip(const Matrix& left, Range strip, const Panels<T>& panels, const Sum& sum,
                    Rows room, Upcoming& upcoming) {
  if (is_transposed(left)) {
    with_type(left.dtype,
              [&](auto type) { pack_transposed<decltype(type), T>(left, strip, room.data); });
  }
  for (Index row = 0; row < strip.size; row += kTileRows) {
    const Range tile{strip.start + row, std::min(kTileRows, strip.size - row)};
    auto multiply = [&](auto rows) {
      multiply_panels(rows, tile.size, panels, sum.from(tile.start), &upcoming);
    };
    const Index group = row / kGroupRows * group_size<T>(left.size[1]);
    if (is_transposed(left))
      multiply(PackedRows{room.data + group + row % kGroupRows});
    else
      multiply(as_multiplied(left.slice(0, tile), kIsPaired<T>, room));
  }
}

// `T` is `float` or `Paired`. It `has_neighbours` if another thread may be filling the same rows.
template <class T>
void multiply_block_as(const Product& product, bool has_neighbours) {
  constexpr Index kBlockDepth = kStep<T> * kBlockSteps;
  const Index rows = product.result.size[0], columns = product.result.size[1];
  const Index depth = product.left.size[1], count = ceil_div(columns, kPanel);
  const Index layers = std::max<Index>(1, ceil_div(depth, kBlockDepth));
  const bool in_place = product.result.dtype == Dtype::float32 && columns % kPanel == 0 &&
                        !(has_neighbours && layers > 1);
  Scratch scratch;
  T* packed = scratch.allocate<T>(count * panel_size<T>(kBlockDepth));
  Panel* list = scratch.allocate<Panel>(count);
  Rows room = scratch.rows(kStripRows, kBlockDepth);
  Sum sum{in_place ? rows_of(product.result) : scratch.rows(rows, columns),
          product.widened_bias(scratch)};
  auto strip_of = [&](Range part, Index first) {
    return product.left.slice(1, part).slice(0, {first, std::min(kStripRows, rows - first)});
  };
  for (Index layer = 0; layer < layers; ++layer, sum.start = sum.result) {
    Range part = split(depth, layers, layer, kPanel);
    with_type(product.right.dtype, [&](auto type) {
      pack_panels<decltype(type)>(product.right.slice(0, part), packed);
    });
    for (Index i = 0; i < count; ++i) list[i] = {packed + i * panel_size<T>(part.size), i * kPanel};
    for (Index first = 0; first < rows; first += kStripRows) {
      Range strip{first, std::min(kStripRows, rows - first)};
      Upcoming upcoming;
      if (strip.end() < rows) {
        const Matrix next = strip_of(part, strip.end());
        upcoming.add(next);
        // A shallow product is over too soon to prefetch its sums.
        if (kIsWide && depth > kBlockSteps)
          upcoming.add(as_matrix(sum.result.from(strip.end()), next.size[0], columns));
      } else if (layer + 1 < layers) {
        const Range next = split(depth, layers, layer + 1, kPanel);
        upcoming.add(strip_of(next, 0));
        if (product.right.is_strided()) upcoming.add(product.right.slice(0, next).as_matrix());
      }
      if (layer + 1 == layers && !in_place) upcoming.add(product.result.slice(0, strip));
      multiply_strip(product.left.slice(1, part), strip, Panels<T>{list, count, part.size}, sum,
                     room, upcoming);
      if (in_place || layer + 1 < layers) continue;
      narrow(sum.result.from(first), product.result.slice(0, strip));
    }
  }
}

inline void multiply_block(const Product& product, bool has_neighbours = false) {
  if (product.right.rounds) return multiply_block_as<Paired>(product, has_neighbours);
  multiply_block_as<float>(product, has_neighbours);
}

}  // namespace fxcast
