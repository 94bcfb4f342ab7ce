// Moving values between the lanes of vectors.
#pragma once

#include <utility>

#include "vector.h"

namespace fxcast {

typedef float Four __attribute__((vector_size(16)));

// The sum of the lanes of each argument.
FXCAST_INLINE Four sum_each(Vector a, Vector b, Vector c, Vector d);
FXCAST_INLINE void transpose(Vector (&rows)[kLanes]);
// From triples in a row to one vector for each place in a triple.
FXCAST_INLINE void deinterleave(Vector (&values)[3]);

// Each lane takes lane `Source(lane)` of `a` and `b`, laid end to end.
template <int (*Source)(int), int... Lane>
FXCAST_INLINE Vector shuffle(Vector a, Vector b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Source(Lane)...);
#else
  constexpr Mask kSources{Source(Lane)...};
  return __builtin_shuffle(a, b, kSources);
#endif
}

template <int (*Source)(int)>
FXCAST_INLINE Vector shuffle(Vector a, Vector b) {
  return shuffle<Source>(a, b, std::make_integer_sequence<int, kLanes>{});
}

// AVX2 alone has no one instruction that takes any lanes of two vectors.
#if defined(__AVX2__) && !defined(__AVX512F__)

FXCAST_INLINE Four sum_each(Vector a, Vector b, Vector c, Vector d) {
  __m256 halves = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
  return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}

FXCAST_INLINE void transpose(Vector (&rows)[kLanes]) {
  __m256 pairs[8], fours[8];
  FXCAST_UNROLL
  for (int i = 0; i < 8; i += 2) {
    pairs[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
    pairs[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
  }
  FXCAST_UNROLL
  for (int i = 0; i < 8; i += 2) {
    int first = i / 4 * 4 + i / 2 % 2;
    fours[i] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0x44);
    fours[i + 1] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0xee);
  }
  FXCAST_UNROLL
  for (int i = 0; i < 4; ++i) {
    rows[i] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x20);
    rows[i + 4] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x31);
  }
}

FXCAST_INLINE void deinterleave(Vector (&values)[3]) {
  const __m256 a = values[0], b = values[1], c = values[2];
  auto gather = [](__m256 first, __m256 second, __m256 third, __m256i order) {
    __m256 mixed = _mm256_blend_ps(_mm256_blend_ps(first, second, 0x92), third, 0x24);
    return _mm256_permutevar8x32_ps(mixed, order);
  };
  values[0] = gather(a, b, c, _mm256_setr_epi32(0, 3, 6, 1, 4, 7, 2, 5));
  values[1] = gather(c, a, b, _mm256_setr_epi32(1, 4, 7, 2, 5, 0, 3, 6));
  values[2] = gather(b, c, a, _mm256_setr_epi32(2, 5, 0, 3, 6, 1, 4, 7));
}

#else

template <int Step, int First>
constexpr int every(int lane) {
  return (Step * lane + First) % (2 * kLanes);
}

template <int Half>
constexpr int zipped(int lane) {
  return (Half * kLanes + lane) / 2 + lane % 2 * kLanes;
}

// Keeps what `every<3, First>` found in two vectors, and takes the rest from the third.
template <int First>
constexpr int completed(int lane) {
  return 3 * lane + First < 2 * kLanes ? lane : 3 * lane + First - kLanes;
}

FXCAST_INLINE Four sum_each(Vector a, Vector b, Vector c, Vector d) {
  auto add_neighbours = [](Vector first, Vector second) __attribute__((always_inline)) {
    return shuffle<every<2, 0> >(first, second) + shuffle<every<2, 1> >(first, second);
  };
  Vector sums = add_neighbours(add_neighbours(a, b), add_neighbours(c, d));
  FXCAST_UNROLL
  for (Index left = kLanes; left > 4; left /= 2) sums = add_neighbours(sums, sums);
  return Four{sums[0], sums[1], sums[2], sums[3]};
}

FXCAST_INLINE void transpose(Vector (&rows)[kLanes]) {
  constexpr int kRounds = __builtin_ctz(kLanes);
  FXCAST_UNROLL
  for (int round = 0; round < kRounds; ++round) {
    Vector next[kLanes];
    FXCAST_UNROLL
    for (Index i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = shuffle<zipped<0> >(rows[i], rows[i + kLanes / 2]);
      next[2 * i + 1] = shuffle<zipped<1> >(rows[i], rows[i + kLanes / 2]);
    }
    FXCAST_UNROLL
    for (Index i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
}

FXCAST_INLINE void deinterleave(Vector (&values)[3]) {
  const Vector a = values[0], b = values[1], c = values[2];
  values[0] = shuffle<completed<0> >(shuffle<every<3, 0> >(a, b), c);
  values[1] = shuffle<completed<1> >(shuffle<every<3, 1> >(a, b), c);
  values[2] = shuffle<completed<2> >(shuffle<every<3, 2> >(a, b), c);
}

#endif

}  // namespace fxcast
