// The right operand of a product, as one thread reads it.
#pragma once

#include <memory>
#include <numeric>

#include "callback.h"
#include "direct_tiles.h"
#include "ends.h"
#include "packing.h"
#include "scratch.h"
#include "tiles.h"

namespace fxcast {

// Half panels take half the cache.
template <class T>
using Packed = std::conditional_t<kWideningIsFree, T, float>;

// How much of one thread's weights those caches can be expected to keep.
constexpr Index kBytesInL2 = 768 << 10, kBytesInL3 = 4 << 20;

// How a weight is read: where it lies, by one of five loops, or from panels made for the call.
enum class Reading { panels, unpaired, crosswise, dots, rows, repacked };

// For `rows` rows in all. The limits are where reading in place and packing took equally long on
// Zen 3, for a 768 x 3072 weight. Those for pairs are Zen 5's, with that weight in L3.
inline Reading choose_reading(const Weight& right, Index rows) {
  auto up_to = [&](Index most, Index most_if_widening_costs, Reading reading) {
    return rows <= (kWideningIsFree ? most : most_if_widening_costs) ? reading : Reading::repacked;
  };
  if (right.size[0] == 0) return Reading::repacked;
  if (right.lies_in_pairs(0))
    return right.rounds ? Reading::panels : up_to(8, 4, Reading::unpaired);
  if (right.lies_in_pairs(1)) return up_to(kPairsAreFaster ? 4 : 16, 6, Reading::crosswise);
  if (right.has_pairs()) return Reading::repacked;
  if (right.is_packed[1] && right.stride[0] == kPanel && right.jump[0] == kPanel * kPanel)
    return up_to(rows, 6, Reading::panels);
  if (right.is_packed[0]) return up_to(16, 6, Reading::crosswise);
  if (!right.is_strided()) return Reading::repacked;
  if (right.stride[0] == 1 && right.size[0] >= kLanes) return up_to(36, 8, Reading::dots);
  return right.stride[1] == 1 ? up_to(12, 6, Reading::rows) : Reading::repacked;
}

// Whether a reading rounds the left operand and multiplies pairs. Where it would have to move the
// weight's values for that, and need not otherwise, it is as fast in float32.
inline bool is_in_pairs(const Weight& right, Reading reading) {
  if (reading == Reading::panels) return right.has_pairs();
  if (reading != Reading::dots) return right.rounds && reading == Reading::repacked;
  const Index depth = right.size[0];
  return right.rounds && right.dtype == Dtype::bfloat16 && depth % 2 == 0 && depth >= 2 * kLanes;
}

inline Rows round_to_pairs(Rows from, Index rows, Index columns, Rows to) {
  for (Index row = 0; row < rows; ++row) round_to_pairs(from[row], columns, to[row]);
  return to;
}

// Puts the rows of `left` in `room`, as floats or pairs.
FXCAST_OUT_OF_LINE Rows convert_rows(const Matrix& left, bool in_pairs, Rows room) {
  const bool only_rounds = in_pairs && left.dtype == Dtype::float32 && left.stride[1] == 1;
  if (!only_rounds) widen(left, room);
  if (!in_pairs) return room;
  return round_to_pairs(only_rounds ? rows_of(left) : room, left.size[0], left.size[1], room);
}

// The rows of `left` as a tile reads them: where they lie, or in `room`. Without AVX-512 it counts
// on keeping them in L1, where the caller's rows might share a few sets.
FXCAST_OUT_OF_LINE Rows as_multiplied(const Matrix& left, bool in_pairs, Rows room) {
  const bool may_stay = kIsWide && left.stride[1] == 1;
  const bool has_whole_pairs =
      left.size[1] % 2 == 0 && left.stride[0] % 2 == 0 && uintptr_t(left.data) % sizeof(float) == 0;
  if (may_stay && in_pairs && left.dtype == Dtype::bfloat16 && has_whole_pairs)
    return {left.as<float>(), left.stride[0] / 2};
  if (may_stay && !in_pairs && left.dtype == Dtype::float32) return rows_of(left);
  return convert_rows(left, in_pairs, room);
}

// Some columns of a weight, and the column at which their sums start.
struct Gate {
  Weight weight;
  Index column = 0;
};

class Factor {
 public:
  // Is told which rows, and which columns of every gate, have just got their sums.
  using Finish = Callback<Range, Range>;

  Factor() = default;

  // `rows` is how many rows it will multiply, over all calls.
  Factor(const Gate& gate, Index rows, Scratch& scratch) : Factor(&gate, 1, rows, scratch) {
    if (const Index runs = tile_width(rows); runs > 1) interleave_runs(runs);
  }

  // The gates are slices of one weight, all of one size.
  FXCAST_OUT_OF_LINE Factor(const Gate* gates, Index count, Index rows, Scratch& scratch)
      : reading_(choose_reading(gates->weight, rows)),
        in_pairs_(is_in_pairs(gates->weight, reading_)),
        gates_(scratch.allocate<Gate>(count)),
        gate_count_(count),
        all_rows_(rows) {
    std::uninitialized_copy_n(gates, count, gates_);
    if (reading_ != Reading::panels && reading_ != Reading::repacked) direct_ = columns();
    if (reading_ == Reading::rows) direct_ -= direct_ % kPanel;
    panel_count_ = ceil_div(columns() - direct_, kPanel);
    panels_ = scratch.allocate<Panel>(count * panel_count_);
    for (Index gate = 0; gate < count && panel_count_; ++gate) list_panels(gate, scratch);
    if (const Index end = (columns() - direct_) % kPanel;
        JoinedEnds::pay(count, end, depth(), rows))
      with_panel_type([&](auto type) {
        using T = decltype(type);
        ends_ = JoinedEnds(panels_ + (panel_count_ - 1) * count, count, end,
                           ceil_div(depth(), kStep<T>), kStep<T> * sizeof(T), scratch);
      });
  }

  // The rows of `sum` have room for whole panels. A caller that repeats a product too large for the
  // cache alternates `backwards`, and so starts with the columns that are still there.
  FXCAST_OUT_OF_LINE void multiply(Rows left, Index rows, const Sum& sum, bool backwards = false,
                                   const Finish& finish = {}, Upcoming* upcoming = nullptr) const {
    for_pieces(rows, kBlockRows, false, [&](Range block) {
      Scratch scratch;
      Rows own = left.from(block.start);
      if (in_pairs_)
        own = round_to_pairs(own, block.size, depth(),
                             scratch.rows(block.size, ceil_div(depth(), 2)));
      multiply_piece(own, block, sum, backwards, finish, upcoming);
    });
  }

  // The same for a left operand of any dtype and strides.
  void multiply(const Matrix& left, const Sum& sum, bool backwards = false,
                Upcoming* upcoming = nullptr) const {
    for_pieces(left.size[0], kBlockRows, false, [&](Range block) {
      Scratch scratch;
      const Rows own =
          as_multiplied(left.slice(0, block), in_pairs_, scratch.rows(block.size, depth()));
      multiply_piece(own, block, sum, backwards, {}, upcoming);
    });
  }

  // For a left operand whose rows come from several places.
  void gather(const Matrix& left, Rows room) const { convert_rows(left, in_pairs_, room); }

  void multiply_gathered(Rows left, Index rows, const Sum& sum) const {
    for_pieces(rows, kBlockRows, false, [&](Range block) {
      multiply_piece(left.from(block.start), block, sum, false, {}, nullptr);
    });
  }

  // About how many steps the tiles of that many rows take.
  Index tile_steps(Index rows) const {
    return ceil_div(rows, kTileRows) * ceil_div(panel_count_ * gate_count_, tile_width(kTileRows)) *
           (in_pairs_ ? depth() / 2 : depth());
  }

 private:
  // The left rows stay in L2 while the columns go by.
  static constexpr Index kBlockRows = 20 * kTileRows;

  // A lone piece or tile is planned without a division, which would slow a narrow layer's step.
  template <class Body>
  static void for_pieces(Index size, Index piece, bool backwards, Body body) {
    for (Index pieces = size > piece ? ceil_div(size, piece) : size > 0, i = 0; i < pieces; ++i) {
      Index start = (backwards ? pieces - 1 - i : i) * piece;
      body(Range{start, std::min(piece, size - start)});
    }
  }

  // Tiles of nearly equal height: 16 rows run faster as 6 + 5 + 5 than as 6 + 6 + 4.
  template <class Body>
  static void for_tiles(Index rows, Index most, Body body) {
    const Index tiles = ceil_div(rows, most), least = tiles > 1 ? rows / tiles : rows;
    const Index taller = rows - least * tiles;
    for (Index tile = 0; tile < tiles; ++tile)
      body(Range{tile * least + std::min(tile, taller), least + (tile < taller)});
  }

  const Weight& weight() const { return gates_->weight; }
  Index depth() const { return weight().size[0]; }
  Index columns() const { return weight().size[1]; }

  // Calls `body` with a value of the type that the listed panels hold.
  template <class Body>
  FXCAST_INLINE void with_panel_type(Body body) const {
    if (in_pairs_) return body(Paired{});
    const bool is_widened = reading_ != Reading::panels && !kWideningIsFree;
    with_type(is_widened ? Dtype::float32 : weight().dtype, body);
  }

  // `left` starts with the first row of `block`, and is in pairs if the weight is read so.
  FXCAST_OUT_OF_LINE void multiply_piece(Rows left, Range block, const Sum& sum, bool backwards,
                                         const Finish& finish, Upcoming* upcoming) const {
    if (direct_) {
      for_pieces(gate_count_, 1, backwards, [&](Range gates) {
        const Gate& gate = gates_[gates.start];
        in_place(left, block.size, gate.weight.slice(1, {0, direct_}),
                 sum.from(block.start, gate.column), backwards);
      });
      if (finish) finish(block, {0, direct_});
    }
    if (panel_count_ == 0) return;
    with_panel_type([&](auto type) {
      by_panels<decltype(type)>(left, block, sum, backwards, finish, upcoming);
    });
  }

  // The gates take turns in the list, so that all the sums of a unit are ready together.
  void list_panels(Index gate, Scratch& scratch) {
    const Weight right = gates_[gate].weight.slice(1, {direct_, columns() - direct_});
    auto list = [&](const auto* first, Index jump) {
      for (Index i = 0; i < panel_count_; ++i)
        panels_[i * gate_count_ + gate] = {first + i * jump,
                                           gates_[gate].column + direct_ + i * kPanel};
    };
    with_type(right.dtype, [&](auto type) {
      using T = decltype(type);
      auto repack = [&](auto packed) {
        const Index size = panel_size<decltype(packed)>(depth());
        auto* room = scratch.allocate<decltype(packed)>(panel_count_ * size);
        pack_panels<T>(right, room);
        list(room, size);
      };
      if (reading_ == Reading::panels) return list(right.at<T>(0, 0), right.jump[1]);
      in_pairs_ ? repack(Paired{}) : repack(Packed<T>{});
    });
  }

  // Cuts a lone gate's panels into `count` runs, which take turns as gates do. A tile then goes on
  // where the last one ended, and a few long streams load up to 40% faster than many short ones.
  FXCAST_OUT_OF_LINE void interleave_runs(Index count) {
    Scratch scratch;
    const Index run = panel_count_ / count;
    Panel* in_order = scratch.allocate<Panel>(run * count);
    std::copy_n(panels_, run * count, in_order);
    for (Index i = 0; i < run * count; ++i) panels_[i] = in_order[i % count * run + i / count];
    is_interleaved_ = true;
  }

  template <class T>
  void by_panels(Rows left, Range block, const Sum& sum, bool backwards, const Finish& finish,
                 Upcoming* upcoming) const {
    // Each tile of rows sweeps as many panels as L2 holds with ease, and then its few sums are
    // finished. Finishing after every panel leaves too little to overlap: 2-4% slower on Zen 3.
    constexpr Index kPieceBytes = kIsWide ? 384 << 10 : 128 << 10;
    const Index gates = gate_count_, bytes = gates * kPanel * sizeof(T) * (depth() + 1);
    Index piece = panel_count_;
    if (piece * bytes > kPieceBytes) {
      const Index width = std::lcm(tile_width(block.size), gates) / gates;
      piece = width * std::max<Index>(1, kPieceBytes / (width * bytes));
    }
    // Only a product that is repeated can count on a cache. One row is bound by its loads, and the
    // hardware foresees those from L3.
    const bool is_far = block.size == all_rows_ ||
                        bytes * panel_count_ > (block.size == 1 ? kBytesInL3 : kBytesInL2);
    // One row has too few sums in a piece to hide their latency: 1-5% slower on Zen 5.
    const bool by_piece = finish && block.size > 1 && !is_interleaved_;
    for_pieces(panel_count_, piece, backwards, [&](Range part) {
      const bool joins = part.end() == panel_count_ && ends_.serve(block.size);
      const Panel* list = panels_ + part.start * gates;
      const Index first = direct_ + part.start * kPanel;
      for_tiles(block.size, kTileRows, [&](Range tile) {
        const Range rows{block.start + tile.start, tile.size};
        if (joins)
          ends_.multiply<T>(left.from(tile.start), rows.size, depth(), sum.from(rows.start));
        const Panels<T> panels{list, (part.size - joins) * gates, depth(), is_far && !tile.start,
                               gates};
        multiply_panels(left.from(tile.start), rows.size, panels, sum.from(rows.start), upcoming);
        if (by_piece) finish(rows, {first, std::min(part.size * kPanel, columns() - first)});
      });
    });
    if (finish && !by_piece) finish(block, {direct_, columns() - direct_});
  }

  void in_place(Rows left, Index rows, const Weight& right, const Sum& sum, bool backwards) const {
    if (reading_ == Reading::unpaired) return unpaired_tiles(left, rows, right, sum);
    if (right.has_pairs()) return crosswise<Paired>(left, rows, right, sum, backwards);
    if (in_pairs_) return by_dots<Paired>(left, rows, right, sum, backwards);
    with_type(right.dtype, [&](auto type) {
      using T = decltype(type);
      if (reading_ == Reading::crosswise) return crosswise<T>(left, rows, right, sum, backwards);
      if (reading_ == Reading::rows) return by_rows<T>(left, rows, right, sum);
      by_dots<T>(left, rows, right, sum, backwards);
    });
  }

  // For a weight that was packed for its transpose: a few of its panels at a time.
  template <class T>
  static void crosswise(Rows left, Index rows, const Weight& right, Sum sum, bool backwards) {
    constexpr Index kDepth = 16 * kPanel, kColumns = 128, kMostRows = 3;
    for_pieces(right.size[0], kDepth, backwards, [&](Range depth) {
      for_pieces(right.size[1], kColumns, false, [&](Range columns) {
        const Weight part = right.slice(0, depth).slice(1, columns);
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
  static void by_rows(Rows left, Index rows, const Weight& right, Sum sum) {
    constexpr Index kDepth = 8;  // More than L1 has ways, and the rows may evict each other.
    for_pieces(right.size[0], kDepth, false, [&](Range depth) {
      const Strip<T> strip{right.at<T>(depth.start, 0), 0, right.size[1] / kPanel, depth.size,
                           right.stride[0]};
      for_tiles(rows, kTileRows, [&](Range tile) {
        multiply_panels(left.from(tile.start, depth.start), tile.size, strip, sum.from(tile.start));
      });
      sum.start = sum.result;
    });
  }

  // For a weight that lies as [columns][depth].
  template <class T>
  static void by_dots(Rows left, Index rows, const Weight& right, const Sum& sum, bool backwards) {
    if (rows <= 2) return by_dots<T, 2, 4>(left, rows, right, sum, backwards);
    by_dots<T, kDotRows, kIsWide ? 4 : 3>(left, rows, right, sum, backwards);
  }

  template <class T, Index MostRows, Index Width>
  static void by_dots(Rows left, Index rows, const Weight& right, const Sum& sum, bool backwards) {
    constexpr Index kPieceTiles = 8;  // Their columns stay in cache while the rows go by.
    for_pieces(ceil_div(right.size[1], Width), kPieceTiles, backwards, [&](Range tiles) {
      for_tiles(rows, MostRows, [&](Range part) {
        with_constant<MostRows>(part.size, [&](auto height) {
          dot_tiles<decltype(height)::value, Width, T>(left.from(part.start), right, tiles,
                                                       sum.from(part.start));
        });
      });
    });
  }

  Reading reading_ = Reading::repacked;
  bool in_pairs_ = false, is_interleaved_ = false;
  Gate* gates_ = nullptr;
  Index gate_count_ = 0, all_rows_ = 0;
  Index direct_ = 0;  // How many columns of each gate are not read as panels. The rest are listed.
  Panel* panels_ = nullptr;
  Index panel_count_ = 0;  // Of each gate.
  JoinedEnds ends_;
};

}  // namespace fxcast
