// All that a generated scan includes.
#pragma once

#include "frame.h"
#include "functions.h"
#include "shuffles.h"

#define FXCAST_STAGE static __attribute__((flatten, noinline)) void

namespace fxcast {

template <class T>
FXCAST_INLINE Vector broadcast(const T* from) {
  typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
  if constexpr (std::is_same_v<T, float>) {
    return splat(*from);
  } else {
    const Halves bits = uint16_t(*from) + Halves{};
    T values[kLanes];
    std::memcpy(values, &bits, sizeof values);
    return load(values);
  }
}

// Stores the first lane.
template <class T>
FXCAST_INLINE void put(T* to, Vector value) {
  T values[kLanes];
  store(values, value);
  *to = values[0];
}

template <class T>
FXCAST_OUT_OF_LINE void scatter(Lanes at, T* line, Index stride, Vector value) {
  T values[kLanes];
  store(values, value);
  for (Index i = 0; i < at.count; ++i) line[(at.start + i) * stride] = values[i];
}

// As `for_vectors`, for the whole panels `own` of each run of `Units` values.
template <Index Size, Index Units, class Body>
FXCAST_INLINE void for_units(Range own, Body body) {
  for (Index run = 0; run < Size; run += Units)
    for (Index unit = own.start; unit < own.end(); unit += kLanes) body(Lanes{run + unit, kLanes});
}

// With `padding` in the lanes that lie outside the line.
FXCAST_INLINE Vector inside(Lanes at, Vector value, float padding) {
  if (at.count == kLanes) return value;
  Mask lanes;
  for (Index lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  return select(lanes < int32_t(at.count), value, splat(padding));
}

template <int Distance>
constexpr int opposite(int lane) {
  return lane ^ Distance;
}

// Combines all lanes.
template <int Distance = kLanes / 2, class Combine>
FXCAST_INLINE Vector across(Vector value, Combine combine) {
  value = combine(value, shuffle<opposite<Distance> >(value, value));
  if constexpr (Distance > 1) value = across<Distance / 2>(value, combine);
  return value;
}

}  // namespace fxcast
