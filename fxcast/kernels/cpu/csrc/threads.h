// Running one function on several threads: torch's own OpenMP pool where there is one.
#pragma once

#include <atomic>
#include <new>
#include <system_error>
#include <thread>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "tensor.h"

namespace fxcast {

#ifdef _OPENMP
// Cleared in a forked child, where the pool's threads are gone and waiting for them would hang.
inline bool has_pool = true;
#else
inline bool has_pool = false;
#endif

struct Worker {
  Index index, count;
  // Set when a worker has run out of memory, so that no other waits for it.
  const std::atomic<bool>& failed;
};

// Spins, because a step can take a microsecond; then yields, because the thread that it waits for
// may need this core.
template <class Condition>
void wait_until(Condition is_met) {
  constexpr int kSpins = 200;
  for (int spins = 0; !is_met();) {
    if (spins == kSpins) {
      std::this_thread::yield();
      continue;
    }
    ++spins;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
}

class alignas(2 * kCacheLine) Barrier {
 public:
  void wait(Index members, const Worker& worker) {
    if (members == 1) return;
    Index everyone = round_up(arrivals_.fetch_add(1, std::memory_order_acq_rel) + 1, members);
    wait_until([&] {
      if (worker.failed.load(std::memory_order_relaxed)) throw std::bad_alloc();
      return arrivals_.load(std::memory_order_acquire) >= everyone;
    });
  }

 private:
  std::atomic<Index> arrivals_{0};
};

// How many of `threads` are worth waking for `work` multiply-adds.
inline Index useful_threads(Index threads, double work) {
  // About 3 us of work for a thread of the pool, and 100 us for one that must be started.
  double least = has_pool ? 1 << 15 : 1 << 21;
  return std::clamp<double>(work / least, 1, threads);
}

// Calls `body(worker)` on `wanted` threads at once, or on fewer if the system gives no more.
template <class Body>
void parallel([[maybe_unused]] Index threads, Index wanted, Body body) {
  std::atomic<bool> failed{false};
  auto work = [&](Index index, Index count) {
    try {
      if (index < count) body(Worker{index, count, failed});
    } catch (const std::bad_alloc&) {
      failed = true;
    }
  };
  if (wanted <= 1) {
    work(0, 1);
#ifdef _OPENMP
  } else if (has_pool) {
    // Asking for only `wanted` would make libgomp end the others, and start them again for torch.
#pragma omp parallel num_threads(threads)
    work(omp_get_thread_num(), std::min<Index>(wanted, omp_get_num_threads()));
#endif
  } else {
    std::atomic<Index> count{0};
    std::vector<std::thread> started;
    started.reserve(wanted);
    try {
      for (Index index = 1; index < wanted; ++index)
        started.emplace_back([&, index] {
          wait_until([&] { return count > 0; });
          work(index, count);
        });
    } catch (const std::exception&) {
      // Those that did start share the work.
    }
    count = started.size() + 1;
    work(0, count);
    for (std::thread& thread : started) thread.join();
  }
  if (failed) throw std::bad_alloc();
}

// Calls `body(task)` for each task. A thread that is held up leaves its share to the others.
template <class Body>
void for_tasks(Index threads, Index wanted, Index tasks, Body body) {
  std::atomic<Index> taken{0};
  parallel(threads, std::min(wanted, tasks), [&](const Worker& worker) {
    // A fixed first task lets a thread find the same weights in its cache on the next call.
    for (Index task = worker.index; task < tasks; task = worker.count + taken++) body(task);
  });
}

}  // namespace fxcast
