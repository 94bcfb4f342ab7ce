// The right operand of a product, as one thread reads it.
#pragma once

#include "scratch.h"
#include "tiles.h"

namespace fxcast {

template <class T>
Panels<T> packed_panels(const T* data, Index depth, Index columns) {
  return {data, ceil_div(columns, kPanel), depth, depth * kPanel};
}

// Half panels take half the cache.
template <class T>
using Packed = std::conditional_t<kWideningIsFree, T, float>;

// How a weight is read: where it lies, by one of four loops, or from panels made for the call.
enum class Reading { panels, crosswise, dots, rows, repacked };

// For `rows` rows in all. The limits are where reading in place and packing took equally long on
// Zen 3, for a 768 x 3072 weight.
inline Reading choose_reading(const Weight& right, Index rows) {
  auto up_to = [&](Index most, Index most_if_widening_costs, Reading reading) {
    return rows <= (kWideningIsFree ? most : most_if_widening_costs) ? reading : Reading::repacked;
  };
  if (right.size[0] == 0) return Reading::repacked;
  if (right.is_packed[1] && right.stride[0] == kPanel && right.jump[0] == kPanel * kPanel)
    return up_to(rows, 6, Reading::panels);
  if (right.is_packed[0]) return up_to(16, 6, Reading::crosswise);
  if (!right.is_strided()) return Reading::repacked;
  if (right.stride[0] == 1 && right.size[0] >= kLanes) return up_to(36, 8, Reading::dots);
  return right.stride[1] == 1 ? up_to(12, 6, Reading::rows) : Reading::repacked;
}

class Factor {
 public:
  Factor() = default;

  // `rows` is how many rows it will multiply, over all calls.
  Factor(const Weight& right, Index rows, Scratch& scratch)
      : reading_(choose_reading(right, rows)) {
    const auto [depth, columns] = right.size;
    Index direct = reading_ == Reading::repacked ? 0 : columns;
    if (reading_ == Reading::rows) direct -= direct % kPanel;
    direct_ = right.slice(1, {0, direct});
    const Weight rest = right.slice(1, {direct, repacked_columns_ = columns - direct});
    if (repacked_columns_ == 0) return;
    with_type(right.dtype, [&](auto type) {
      using T = decltype(type);
      auto* room = scratch.allocate<Packed<T>>(rest.size[0] * round_up(rest.size[1], kPanel));
      pack_panels<T>(rest, room);
      repacked_ = room;
    });
  }

  // The rows of `sum` have room for whole panels. A caller that repeats a product too
  // large for the cache alternates `backwards`, and so starts with the columns that are still
  // there.
  void multiply(Rows left, Index rows, const Sum& sum, bool backwards = false) const {
    // The left rows stay in L2 while the columns go by.
    constexpr Index kBlockRows = 20 * kTileRows;
    with_type(direct_.dtype, [&](auto type) {
      using T = decltype(type);
      const auto* repacked = static_cast<const Packed<T>*>(repacked_);
      for_pieces(rows, kBlockRows, false, [&](Range block) {
        if (direct_.size[1])
          in_place<T>(left.from(block.start), block.size, sum.from(block.start), backwards);
        if (repacked_columns_)
          by_panels(packed_panels(repacked, direct_.size[0], repacked_columns_),
                    left.from(block.start), block.size, sum.from(block.start, direct_.size[1]),
                    backwards);
      });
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
  void in_place(Rows left, Index rows, const Sum& sum, bool backwards) const {
    if (reading_ == Reading::crosswise) return crosswise<T>(left, rows, sum, backwards);
    if (reading_ == Reading::dots) return by_dots<T>(left, rows, sum, backwards);
    if (reading_ == Reading::rows) return by_rows<T>(left, rows, sum);
    Panels<T> panels{direct_.at<T>(0, 0), ceil_div(direct_.size[1], kPanel), direct_.size[0],
                     direct_.jump[1]};
    by_panels(panels, left, rows, sum, backwards);
  }

  template <class T>
  static void by_panels(const Panels<T>& all, Rows left, Index rows, const Sum& sum,
                        bool backwards) {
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

  // For a weight that was packed for its transpose: a few of its panels at a time.
  template <class T>
  void crosswise(Rows left, Index rows, Sum sum, bool backwards) const {
    constexpr Index kDepth = 16 * kPanel, kColumns = 128, kMostRows = 3;
    for_pieces(direct_.size[0], kDepth, backwards, [&](Range depth) {
      for_pieces(direct_.size[1], kColumns, false, [&](Range columns) {
        const Weight part = direct_.slice(0, depth).slice(1, columns);
        for_tiles(rows, kMostRows, [&](Range tile) {
          with_constant<kMostRows>(tile.size, [&](auto height) {
            crosswise_tiles<decltype(height)::value, T>(left.from(tile.start, depth.start), part,
                                                        sum.from(tile.start, columns.start));
          });
        });
      });
      sum.start = sum.result;
    });
  }

  // For a weight that lies as [depth][columns]: a few of its rows at a time, from end to end.
  template <class T>
  void by_rows(Rows left, Index rows, Sum sum) const {
    constexpr Index kDepth = 8;  // More than L1 has ways, and the rows may evict each other.
    const Index stride = direct_.stride[0];
    for_pieces(direct_.size[0], kDepth, false, [&](Range depth) {
      Strip<T> strip{direct_.at<T>(depth.start, 0), direct_.size[1] / kPanel, depth.size, stride};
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

  Reading reading_ = Reading::repacked;
  Weight direct_;  // The first columns, which are read in place. The rest are repacked.
  const void* repacked_ = nullptr;
  Index repacked_columns_ = 0;
};

}  // namespace fxcast
