// The right operand of a product, as one thread reads it.
#pragma once

#include "scratch.h"
#include "tiles.h"

namespace fxcast {

// Copies `right[depth, columns]` to `[panels][depth][kPanel]`, with zeros after the last column.
template <class From, class To>
void pack_panels(const Matrix& right, To* to) {
  const Index depth = right.size[0], columns = right.size[1];
  const Index depth_stride = right.stride[0], column_stride = right.stride[1];
  const From* from = right.as<From>();
  auto place = [=](Index k, Index column) {
    return to + column / kPanel * depth * kPanel + k * kPanel + column % kPanel;
  };
  Index packed = 0;
  if (depth_stride == 1 && column_stride != 1) {
    for (; packed + kLanes <= columns; packed += kLanes) {
      const From* first = from + packed * column_stride;
      To* target = place(0, packed);
      for_vectors(depth, [=](Lanes at) {
        Vector square[kLanes];
        FXCAST_UNROLL
        for (Index i = 0; i < kLanes; ++i) {
          __builtin_prefetch(first + (i + kLanes) * column_stride + at.start);
          square[i] = at.load(first + i * column_stride);
        }
        transpose(square);
        FXCAST_UNROLL
        for (Index i = 0; i < kLanes; ++i)
          if (i < at.count) store(target + (at.start + i) * kPanel, square[i]);
      });
    }
  } else if (column_stride == 1) {
    // A few rows at a time, so that both the reads and the writes run along cache lines.
    constexpr Index kRows = 8;
    packed = columns / kPanel * kPanel;
    for (Index first = 0; first < depth; first += kRows)
      for (Index column = 0; column < packed; column += kPanel)
        for (Index k = first; k < std::min(first + kRows, depth); ++k) {
          const From* source = from + k * depth_stride + column;
          __builtin_prefetch(source + kRows * depth_stride);
          store(place(k, column), load(source));
          store(place(k, column) + kLanes, load(source + kLanes));
        }
  }
  for (; packed < round_up(columns, kPanel); packed += kLanes) {
    Lanes at{packed, std::clamp<Index>(columns - packed, 0, kLanes)};
    for (Index k = 0; k < depth; ++k)
      store(place(k, packed), at.load(from + k * depth_stride, column_stride));
  }
}

template <class T>
Panels<T> packed_panels(const T* data, Index depth, Index columns) {
  return {data, ceil_div(columns, kPanel), depth};
}

// Half panels take half the cache.
template <class T>
using Packed = std::conditional_t<kWideningIsFree, T, float>;

// Where reading in place and packing took equally long on Zen 3, for a 768 x 3072 weight.
constexpr Index kMostDotRows = kWideningIsFree ? 36 : 8, kMostPanelRows = kWideningIsFree ? 12 : 6;

// Whether `rows` rows in all are too few to repay packing `right`, and it can be read as it is.
inline bool reads_in_place(const Matrix& right, Index rows) {
  if (right.stride[0] == 1 && right.size[0] >= kLanes) return rows <= kMostDotRows;
  return right.stride[1] == 1 && right.size[0] > 0 && rows <= kMostPanelRows;
}

class Factor {
 public:
  Factor() = default;

  // `rows` is how many rows it will multiply, over all calls. `panels` may hold `right` packed.
  Factor(const Matrix& right, Index rows, Scratch& scratch, const void* panels = nullptr)
      : packed_(panels) {
    const Index depth = right.size[0], columns = right.size[1];
    Index direct = reads_in_place(right, rows) ? columns : 0;
    has_dots_ = right.stride[0] == 1 && depth >= kLanes;
    if (!has_dots_) direct -= direct % kPanel;
    direct_ = right.slice(1, {0, direct});
    packed_columns_ = columns - direct;
    if (panels && !direct) return;
    with_type(right.dtype, [&](auto type) {
      using T = decltype(type);
      auto* room = scratch.allocate<Packed<T>>(depth * round_up(packed_columns_, kPanel));
      pack_panels<T>(right.slice(1, {direct, packed_columns_}), room);
      packed_ = room;
    });
  }

  // The rows of `sum` have room for whole panels. A caller that repeats a product too large for
  // the cache alternates `backwards`, and so starts with the columns that are still there.
  void multiply(Rows left, Index rows, const Sum& sum, bool backwards = false) const {
    // The left rows stay in L2 while the columns go by.
    constexpr Index kBlockRows = 20 * kTileRows;
    with_type(direct_.dtype, [&](auto type) {
      using T = decltype(type);
      for (Index row = 0; row < rows; row += kBlockRows) {
        Index count = std::min(kBlockRows, rows - row);
        if (direct_.size[1] && has_dots_)
          by_dots<T>(left.from(row), count, sum.from(row), backwards);
        if (direct_.size[1] && !has_dots_) by_rows<T>(left.from(row), count, sum.from(row));
        by_panels<Packed<T>>(left.from(row), count, sum.from(row, direct_.size[1]), backwards);
      }
    });
  }

 private:
  template <class Body>
  static void for_pieces(Index size, Index piece, bool backwards, Body body) {
    for (Index pieces = ceil_div(size, piece), i = 0; i < pieces; ++i) {
      Index start = (backwards ? pieces - 1 - i : i) * piece;
      body(Range{start, std::min(piece, size - start)});
    }
  }

  // Tiles of nearly equal height: 16 rows run faster as 6 + 5 + 5 than as 6 + 6 + 4.
  template <class Body>
  static void for_tiles(Index rows, Index most, Body body) {
    const Index tiles = ceil_div(rows, most), least = rows / tiles, taller = rows % tiles;
    for (Index tile = 0; tile < tiles; ++tile)
      body(Range{tile * least + std::min(tile, taller), least + (tile < taller)});
  }

  template <class T>
  void by_panels(Rows left, Index rows, const Sum& sum, bool backwards) const {
    auto all = packed_panels(static_cast<const T*>(packed_), direct_.size[0], packed_columns_);
    // Each tile of rows sweeps as many panels as L2 holds with ease.
    constexpr Index kPieceBytes = 128 << 10;
    const Index width = tile_width(rows), bytes = width * kPanel * sizeof(T) * (all.depth + 1);
    const Index piece = width * std::max<Index>(1, kPieceBytes / bytes);
    for_pieces(all.count, piece, backwards, [&](Range panels) {
      for_tiles(rows, kTileRows, [&](Range tile) {
        multiply_panels(left.from(tile.start), tile.size, slice_panels(all, panels),
                        sum.from(tile.start, panels.start * kPanel));
      });
    });
  }

  // For a weight that lies as [depth][columns]: a few of its rows at a time, from end to end.
  template <class T>
  void by_rows(Rows left, Index rows, Sum sum) const {
    constexpr Index kDepth = 8;  // More than L1 has ways, and the rows may evict each other.
    const Index stride = direct_.stride[0];
    for_pieces(direct_.size[0], kDepth, false, [&](Range depth) {
      Strip<T> strip{direct_.as<T>() + depth.start * stride, direct_.size[1] / kPanel, depth.size,
                     stride};
      for_tiles(rows, kTileRows, [&](Range tile) {
        multiply_panels(left.from(tile.start, depth.start), tile.size, strip, sum.from(tile.start));
      });
      sum.start = sum.result;
    });
  }

  // For a weight that lies as [columns][depth].
  template <class T>
  void by_dots(Rows left, Index rows, const Sum& sum, bool backwards) const {
    if (rows <= 2)
      by_dots<T, 2, 4>(left, rows, sum, backwards);
    else
      by_dots<T, kDotRows, 3>(left, rows, sum, backwards);
  }

  template <class T, Index MostRows, Index Width>
  void by_dots(Rows left, Index rows, const Sum& sum, bool backwards) const {
    constexpr Index kPieceTiles = 8;  // Their columns stay in cache while the rows go by.
    for_pieces(ceil_div(direct_.size[1], Width), kPieceTiles, backwards, [&](Range tiles) {
      for_tiles(rows, MostRows, [&](Range part) {
        with_constant<MostRows>(part.size, [&](auto height) {
          dot_tiles<decltype(height)::value, Width, T>(left.from(part.start), direct_, tiles,
                                                       sum.from(part.start));
        });
      });
    });
  }

  Matrix direct_;  // The first columns, which are read in place. The rest are packed.
  bool has_dots_ = false;
  const void* packed_ = nullptr;
  Index packed_columns_ = 0;
};

}  // namespace fxcast
