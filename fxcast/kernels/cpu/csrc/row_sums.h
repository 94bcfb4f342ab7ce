// The sum of any number of rows, as a bias's gradient is.
#pragma once

#include "scratch.h"

namespace fxcast {

// Each row has `Parts` runs of `size` values. They are summed in three stages, because adding a
// million like values to one total would lose a percent of it.
template <Index Parts>
class RowSums {
 public:
  RowSums() = default;
  RowSums(Index size, Scratch& scratch)
      : size_(size),
        recent_(scratch.zero_rows(Parts, size)),
        total_(scratch.zero_rows(Parts, size)) {}

  // Takes one vector of each run, summed over a few rows.
  FXCAST_INLINE void add(Lanes at, const Vector (&sums)[Parts]) {
    FXCAST_UNROLL
    for (Index i = 0; i < Parts; ++i)
      store(recent_[i] + at.start, load(recent_[i] + at.start) + sums[i]);
  }

  // After all the vectors of those rows.
  void end_rows() {
    if (++groups_ % kRecentGroups == 0) settle();
  }

  // With a row for each run.
  Rows totals() {
    settle();
    return total_;
  }

 private:
  static constexpr Index kRecentGroups = 256;

  void settle() {
    accumulate(as_matrix(recent_, Parts, size_), total_);
    std::fill_n(recent_.data, Parts * recent_.stride, 0.f);
  }

  Index size_ = 0, groups_ = 0;
  Rows recent_, total_;
};

}  // namespace fxcast
