// The last columns of each gate, side by side in fewer panels. An LSTM of 50 units then multiplies
// 13 panels, and not the 16 that its weight is padded to.
#pragma once

#include "scratch.h"
#include "tiles.h"

namespace fxcast {

class JoinedEnds {
 public:
  JoinedEnds() = default;

  // Whether joining `columns` of each gate repays its copy, over `rows` rows in all, and the
  // handing out of each row's sums. The limits are Zen 3's.
  static bool pay(Index gates, Index columns, Index depth, Index rows) {
    constexpr Index kLeastRows = 32, kLeastSpared = 24;
    const Index spared = (gates - ceil_div(gates * columns, kPanel)) * depth;
    return columns && rows >= kLeastRows && spared >= kLeastSpared;
  }

  // `ends` has a panel for each gate, of `steps` rows whose lanes take `lane_bytes`.
  FXCAST_OUT_OF_LINE JoinedEnds(const Panel* ends, Index gates, Index columns, Index steps,
                                Index lane_bytes, Scratch& scratch)
      : ends_(ends), gates_(gates), columns_(columns), count_(ceil_div(gates * columns, kPanel)) {
    const Index row_bytes = kPanel * lane_bytes, panel_bytes = steps * row_bytes;
    char* data = scratch.allocate<char>(count_ * panel_bytes);
    std::fill_n(data, count_ * panel_bytes, 0);
    for (Index lane = 0, size; lane < gates * columns; lane += size) {
      size = std::min(columns - lane % columns, kPanel - lane % kPanel);
      auto* from =
          static_cast<const char*>(ends[lane / columns].data) + lane % columns * lane_bytes;
      char* to = data + lane / kPanel * panel_bytes + lane % kPanel * lane_bytes;
      for (Index byte = 0; byte < panel_bytes; byte += row_bytes)
        std::copy_n(from + byte, size * lane_bytes, to + byte);
    }
    list_ = scratch.allocate<Panel>(count_);
    for (Index i = 0; i < count_; ++i) list_[i] = {data + i * panel_bytes, i * kPanel};
    sums_ = scratch.zero_rows(kTileRows, (count_ + 1) * kPanel);
  }

  // With fewer rows, a tile of fewer panels only waits longer for its own sums.
  bool serve(Index rows) const { return count_ && rows >= 3; }

  // Up to `kTileRows` rows. A gate's padding gets the sums of the next gate.
  template <class T>
  void multiply(Rows left, Index rows, Index depth, const Sum& sum) const {
    multiply_panels(left, rows, Panels<T>{list_, count_, depth}, {sums_, {}});
    hand_out(rows, sum);
  }

 private:
  FXCAST_OUT_OF_LINE void hand_out(Index rows, const Sum& into) const {
    for (Index gate = 0; gate < gates_; ++gate)
      for (Index lane = 0; lane < columns_; lane += kLanes) {
        const Sum sum = into.from(0, ends_[gate].column + lane);
        const Rows own = sums_.from(0, gate * columns_ + lane);
        for (Index row = 0; row < rows; ++row) {
          const Vector start = sum.start.data ? load(sum.start[row]) : Vector{};
          store(sum.result[row], load(own[row]) + start);
        }
      }
  }

  const Panel* ends_ = nullptr;
  Index gates_ = 0, columns_ = 0;
  Index count_ = 0;  // Of the panels in `list_`.
  Panel* list_ = nullptr;
  Rows sums_;
};

}  // namespace fxcast
