// Running one function on several threads: torch's own OpenMP pool where there is one.
#pragma once

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>

#include <atomic>
#include <new>
#include <thread>
#include <vector>

#include "callback.h"
#include "tensor.h"

namespace fxcast {

// Torch's OpenMP runtime, through the entry points that GNU's, LLVM's and Intel's all have.
// Linking with -fopenmp could load a second runtime, whose threads would spin against torch's.
struct Pool {
  void (*parallel)(void (*body)(void*), void* argument, unsigned threads, unsigned flags);
  int (*thread_index)();
  int (*thread_count)();

  explicit operator bool() const { return parallel && thread_index && thread_count; }
};

inline Pool pool;

inline Pool pool_in(void* handle) {
  return {reinterpret_cast<decltype(pool.parallel)>(dlsym(handle, "GOMP_parallel")),
          reinterpret_cast<int (*)()>(dlsym(handle, "omp_get_thread_num")),
          reinterpret_cast<int (*)()>(dlsym(handle, "omp_get_num_threads"))};
}

// Looks where the loader did for `library`: in the global scope, which has any preloaded runtime,
// and then in the libraries that it depends on.
inline void find_pool(const char* library) {
  pool = pool_in(RTLD_DEFAULT);
  if (void* handle = pool ? nullptr : dlopen(library, RTLD_LAZY | RTLD_NOLOAD))
    pool = pool_in(handle);
  // In a forked child the pool's threads are gone, and waiting for them would hang.
  pthread_atfork(nullptr, nullptr, [] { pool = {}; });
}

struct Worker {
  Index index, count;
  // Set when a worker has run out of memory, so that no other waits for it.
  const std::atomic<bool>& failed;
};

inline Index usable_cores() {
#ifdef __linux__
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
#endif
  return std::thread::hardware_concurrency();
}

// Spins, because a step can take a microsecond; then yields, because the thread that it waits for
// may need this core.
template <class Condition>
void wait_until(Condition is_met, bool is_crowded = false) {
  constexpr int kSpins = 200;
  for (int spins = 0; !is_met();) {
    if (is_crowded || spins == kSpins) {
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

// How many of `threads` are worth waking for `work` multiply-adds.
inline Index useful_threads(Index threads, double work) {
  // On Zen 3, a spinning thread of the pool breaks even here. Starting one takes about 100 us.
  double least = pool ? 1 << 16 : 1 << 21;
  return std::clamp<double>(work / least, 1, threads);
}

// Calls `body(worker)` on `wanted` threads at once, or on fewer if the system gives no more.
FXCAST_OUT_OF_LINE void parallel(Index threads, Index wanted, Callback<const Worker&> body) {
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
  } else if (pool) {
    auto join = [&] { work(pool.thread_index(), std::min<Index>(wanted, pool.thread_count())); };
    // Asking for only `wanted` would make libgomp end the others, and start them again for torch.
    pool.parallel([](void* call) { (*static_cast<decltype(join)*>(call))(); }, &join, threads, 0);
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
FXCAST_OUT_OF_LINE void for_tasks(Index threads, Index wanted, Index tasks, Callback<Index> body) {
  std::atomic<Index> taken{0};
  parallel(threads, std::min(wanted, tasks), [&](const Worker& worker) {
    // A fixed first task lets a thread find the same weights in its cache on the next call.
    for (Index task = worker.index; task < tasks; task = worker.count + taken++) body(task);
  });
}

// The same, for tasks whose results lie side by side. Those that run at once are far apart.
inline void for_distant_tasks(Index threads, Index wanted, Index tasks, Callback<Index> body) {
  for_tasks(threads, wanted, tasks, [&](Index turn) {
    const Index run = turn % wanted;
    body(run * (tasks / wanted) + std::min(run, tasks % wanted) + turn / wanted);
  });
}

}  // namespace fxcast
