// How the members of a team wait for each other, and hand over what they have written.
#pragma once

#include "threads.h"

namespace fxcast {

// Each member counts on a line of its own. Adding to a shared count would stall it until the line
// had come, and until all its earlier stores had landed.
struct alignas(2 * kCacheLine) Arrivals {
  std::atomic<Index> count{0};
};

// One member's side of a barrier. Between `arrive` and `wait` it may do what concerns no other.
class Barrier {
 public:
  Barrier() = default;  // For a thread that works alone.

  // With more threads than cores it `is_crowded`, and spinning only keeps the others from arriving.
  Barrier(Arrivals* team, Index member, Index members, const Worker& worker, bool is_crowded)
      : team_(team),
        member_(member),
        members_(members),
        failed_(&worker.failed),
        is_crowded_(is_crowded) {}

  void arrive() const {
    if (members_ > 1) team_[member_].count.store(own_count() + 1, std::memory_order_release);
  }

  void wait() const {
    if (members_ == 1) return;
    const Index count = own_count();
    auto all_arrived = [&] {
      if (failed_->load(std::memory_order_relaxed)) throw std::bad_alloc();
      bool all = true;
      for (Index i = 0; i < members_; ++i)
        all &= team_[i].count.load(std::memory_order_acquire) >= count;
      return all;
    };
    wait_until(all_arrived, is_crowded_);
  }

  void meet() const { arrive(), wait(); }

  // A step of few rows would wait for the others' cache lines one by one. These ask for all at
  // once.
  void will_read(const Matrix& from) const { ask_for<0>(from); }
  void will_read(Rows from, Index rows, Index columns) const {
    will_read(as_matrix(from, rows, columns));
  }
  void will_write(Rows to, Index rows, Index columns) const {
    ask_for<1>(as_matrix(to, rows, columns));
  }

 private:
  Index own_count() const { return team_[member_].count.load(std::memory_order_relaxed); }

  template <int Writes>
  void ask_for(const Matrix& rows) const {
    constexpr Index kMostRows = 4;  // With more, Zen 3 gains nothing.
    if (members_ > 1 && rows.size[0] <= kMostRows) prefetch<Writes>(rows);
  }

  Arrivals* team_ = nullptr;
  Index member_ = 0, members_ = 1;
  const std::atomic<bool>* failed_ = nullptr;
  bool is_crowded_ = false;
};

}  // namespace fxcast
