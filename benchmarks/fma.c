// Multiply-adds that touch no memory, in enough independent chains to fill the FMA units.
#if defined(__AVX512F__)
enum { kBytes = 64, kChains = 12 };
#elif defined(__AVX__)
enum { kBytes = 32, kChains = 12 };
#else
enum { kBytes = 16, kChains = 14 };
#endif

typedef float Vector __attribute__((vector_size(kBytes)));

// Returns the number of floating-point operations done.
double multiply_add(long repeats, float factor) {
  Vector sums[kChains];
  for (int chain = 0; chain < kChains; ++chain) sums[chain] = (Vector){factor} + (float)chain;
  for (long repeat = 0; repeat < repeats; ++repeat) {
#pragma GCC unroll 16
    for (int chain = 0; chain < kChains; ++chain) sums[chain] = sums[chain] * factor + factor;
  }
  volatile Vector kept;
  for (int chain = 0; chain < kChains; ++chain) kept = sums[chain];
  return 2.0 * repeats * kChains * (kBytes / sizeof(float));
}
