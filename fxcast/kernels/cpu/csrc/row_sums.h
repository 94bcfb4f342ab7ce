// The sum of any number of rows, as a bias's gradient is.
#pragma once

#include "scratch.h"

namespace fxcast {

// Each row has `Parts` runs of `size` values. They are summed in three stages, because adding a
// million like values to one total would lose a percent of it.
template <Index Parts>
class RowSums {
 public:
  static constexpr Index kMostRows = 32;  // For one call of `add`.

  RowSums() = default;
  RowSums(Index size, Scratch& scratch)
      : size_(size),
        recent_(scratch.zero_rows(Parts, size)),
        total_(scratch.zero_rows(Parts, size)) {}

  // The runs of a row are `stride` apart.
  void add(Rows rows, Index count, Index stride) {
    for_vectors(size_, [=, recent = recent_](Lanes at) {
      Vector sums[Parts] = {};
      for (Index row = 0; row < count; ++row) {
        FXCAST_UNROLL
        for (Index i = 0; i < Parts; ++i) sums[i] += at.load(rows[row] + i * stride);
      }
      FXCAST_UNROLL
      for (Index i = 0; i < Parts; ++i)
        store(recent[i] + at.start, load(recent[i] + at.start) + sums[i]);
    });
    if (++calls_ % kRecentCalls == 0) settle();
  }

  // With a row for each run.
  void copy_to(Rows result) {
    settle();
    copy(total_, Parts, size_, result);
  }

 private:
  static constexpr Index kRecentCalls = 256;

  void settle() {
    accumulate(as_matrix(recent_, Parts, size_), total_);
    std::fill_n(recent_.data, Parts * recent_.stride, 0.f);
  }

  Index size_ = 0, calls_ = 0;
  Rows recent_, total_;
};

}  // namespace fxcast
