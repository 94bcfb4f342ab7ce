// Products of bfloat16 values in pairs, two to a lane, summed in float32.
//
// Every build has them, so that a module runs wherever it is loaded. Only AVX512-BF16 makes them
// faster than float32, and it takes values below 1.2e-38 for zero.
#pragma once

#include "vector.h"

namespace fxcast {

// A bfloat16 that shares its lane with its neighbour along the depth of a product.
enum class Paired : uint16_t {};

template <class T>
constexpr bool kIsPaired = std::is_same_v<T, Paired>;

// How much of the depth one multiplication covers.
template <class T>
constexpr Index kStep = kIsPaired<T> ? 2 : 1;

FXCAST_INLINE Bits load(const Paired* from) { return (Bits)load((const float*)from); }
FXCAST_INLINE void store(Paired* to, Bits pairs) { store((float*)to, (Vector)pairs); }

FXCAST_INLINE Vector first_of(Bits pairs) { return (Vector)(pairs << 16); }
FXCAST_INLINE Vector second_of(Bits pairs) { return (Vector)(pairs & 0xffff0000); }

#ifdef __AVX512BF16__

constexpr bool kPairsAreFaster = true;

FXCAST_INLINE Vector multiply_add(Bits left, Bits right, Vector sum) {
  return _mm512_dpbf16_ps(sum, (__m512bh)left, (__m512bh)right);
}

// Rounds the lanes of `low` and then those of `high`, so that neighbours become pairs.
FXCAST_INLINE void store_rounded(Paired* to, Vector low, Vector high) {
  store(to, (Bits)_mm512_cvtne2ps_pbh(high, low));
}

// Rounds both, and makes a pair of each lane of theirs.
FXCAST_INLINE Bits pair_up(Vector first, Vector second) {
  const Bits lanes{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return (Bits)_mm512_permutexvar_epi16((__m512i)(lanes | (lanes + 16) << 16),
                                        (__m512i)_mm512_cvtne2ps_pbh(second, first));
}

#else

constexpr bool kPairsAreFaster = false;

FXCAST_INLINE Vector multiply_add(Bits left, Bits right, Vector sum) {
  return (sum + second_of(left) * second_of(right)) + first_of(left) * first_of(right);
}

FXCAST_INLINE void store_rounded(Paired* to, Vector low, Vector high) {
  store((BFloat16*)to, low);
  store((BFloat16*)to + kLanes, high);
}

FXCAST_INLINE Bits pair_up(Vector first, Vector second) {
  return bfloat16_bits(first) | bfloat16_bits(second) << 16;
}

#endif

FXCAST_INLINE Vector multiply_add(Vector left, Vector right, Vector sum) {
  return sum + left * right;
}

// A value of a left operand in every lane, for a right one of `T`. A pair takes one float's room.
template <class T>
FXCAST_INLINE auto broadcast(const float* from) {
  if constexpr (kIsPaired<T>) {
    uint32_t pair;
    std::memcpy(&pair, from, sizeof pair);
    return Bits{} + pair;
  } else {
    return splat(*from);
  }
}

// Fills whole vectors of `to`, which may be `from`, with zeros after the last value.
inline void round_to_pairs(const float* from, Index size, float* to) {
  Index start = 0;
  for (; start + 2 * kLanes <= size; start += 2 * kLanes)
    store_rounded((Paired*)to + start, load(from + start), load(from + start + kLanes));
  if (start == size) return;
  const Index low = std::min(size - start, kLanes), high = size - start - low;
  store_rounded((Paired*)to + start, Lanes{start, low}.load(from),
                Lanes{start + low, high}.load(from));
}

}  // namespace fxcast
