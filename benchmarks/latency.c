// Two threads that hand one cache line back and forth.
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <time.h>

enum { kAsked, kAnswered, kStopped };
enum { kReadings = 20, kPassesPerReading = 1000, kMostNanoseconds = 1000000000 };

static void* answer(void* shared) {
  atomic_int* turn = shared;
  for (int seen; (seen = *turn) != kStopped;) {
    if (seen == kAsked) *turn = kAnswered;
  }
  return 0;
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1e9 + time.tv_nsec;
}

// The best of many readings, because the threads may start on one core.
double nanoseconds_per_pass(void) {
  _Alignas(128) atomic_int turn = kAsked;
  pthread_t partner;
  if (pthread_create(&partner, 0, answer, &turn)) return INFINITY;
  while (turn != kAnswered) {}
  double best = INFINITY, deadline = now() + kMostNanoseconds;
  for (int reading = 0; reading < kReadings && now() < deadline; ++reading) {
    double start = now();
    for (int pass = 0; pass < kPassesPerReading; pass += 2) {
      turn = kAsked;
      while (turn != kAnswered) {}
    }
    double each = (now() - start) / kPassesPerReading;
    if (each < best) best = each;
  }
  turn = kStopped;
  pthread_join(partner, 0);
  return best;
}
