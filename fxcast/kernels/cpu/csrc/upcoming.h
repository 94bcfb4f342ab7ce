// Memory that will be needed after a product. Each tile asks for a little of it, so that the wait
// overlaps the arithmetic. Asked for all at once, it would stall the core.
#pragma once

#include "tensor.h"

namespace fxcast {

class Upcoming {
 public:
  // Bytes that lie together, and how many steps it takes to ask for them.
  struct Run {
    const char* data;
    Index steps;
  };

  Upcoming() = default;

  // For tiles that take about `steps` in all. If those are few, each asks for more on AVX-512.
  explicit Upcoming(Index steps) : steps_(steps) {}

  // This is only a hint, so a matrix that is contiguous along neither side is left out.
  FXCAST_OUT_OF_LINE void add(const Matrix& matrix) {
    const int along = matrix.stride[1] == 1;
    if (matrix.stride[along] != 1 || !matrix.size[0] || !matrix.size[1] || end_ == kMost) return;
    const Index size = element_size(matrix.dtype);
    Index runs = matrix.size[!along], length = matrix.size[along];
    if (matrix.stride[!along] == length) length *= runs, runs = 1;
    blocks_[end_++] = {matrix.data, length * size, runs, matrix.stride[!along] * size};
    bytes_ += runs * length * size;
    // An eighth is to spare, because `steps_` is rough and the last step of a run is not full.
    while (kIsWide && steps_ && step_bytes_ < kCacheLine &&
           step_bytes_ * steps_ < bytes_ + bytes_ / 8)
      step_bytes_ += 8;
  }

  Index step_bytes() const { return kIsWide ? step_bytes_ : kLeastStepBytes; }

  // Up to `steps` of the next run; or none, when all have been taken.
  FXCAST_INLINE Run take(Index steps) {
    if (rest_.steps == 0 && next_ < end_) {
      Block& block = blocks_[next_];
      rest_ = {block.data, ceil_div(block.run_bytes, step_bytes())};
      block.data += block.stride;
      next_ += --block.runs == 0;
    }
    const Run run{rest_.data, std::min(steps, rest_.steps)};
    rest_ = {run.data + run.steps * step_bytes(), rest_.steps - run.steps};
    return run;
  }

 private:
  static constexpr Index kMost = 10;
  // About what memory delivers to one core in a step of a tile. L3 delivers more.
  static constexpr Index kLeastStepBytes = kIsWide ? 32 : 8;

  struct Block {
    const char* data;
    Index run_bytes, runs, stride;
  };

  Index steps_ = 0, bytes_ = 0, step_bytes_ = kLeastStepBytes;
  Block blocks_[kMost];
  Index next_ = 0, end_ = 0;
  Run rest_{};
};

}  // namespace fxcast
