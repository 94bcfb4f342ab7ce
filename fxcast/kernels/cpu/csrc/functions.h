// The functions that a generated step may call, beside the activations. Each is good to a few units
// in the last place, and treats NaN and the infinities as the C library does.
#pragma once

#include <cmath>
#include <limits>

#include "activations.h"

namespace fxcast {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

FXCAST_INLINE Vector truth(Mask mask) { return select(mask, splat(1), Vector{}); }
FXCAST_INLINE Vector abs(Vector x) { return (Vector)((Bits)x & 0x7fffffff); }
FXCAST_INLINE Vector maximum(Vector a, Vector b) { return select((a > b) | (a != a), a, b); }
FXCAST_INLINE Vector minimum(Vector a, Vector b) { return select((a < b) | (a != a), a, b); }

// A product that is rounded before it is added to, as in torch. Backward computes some values
// again, and compares them with forward's, so no compiler may choose where to fuse the two.
FXCAST_INLINE Vector times(Vector a, Vector b) {
  Vector product = a * b;
#if defined(__FMA__)
  asm("" : "+v"(product));
#elif defined(__aarch64__)
  asm("" : "+w"(product));
#endif
  return product;
}

template <class Half>
FXCAST_INLINE Vector rounded(Vector x) {
  Half values[kLanes];
  store(values, x);
  return load(values);
}

template <class Function, class... Others>
FXCAST_OUT_OF_LINE Vector each_lane(Function function, Vector x, Others... others) {
  for (Index lane = 0; lane < kLanes; ++lane) x[lane] = function(x[lane], others[lane]...);
  return x;
}

inline float exponent_of(float x) {
  int exponent = 0;
  if (std::isfinite(x)) std::frexp(x, &exponent);
  return exponent;
}

FXCAST_INLINE Vector sqrt(Vector x) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(kAllLanes, x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#else
  return each_lane(sqrtf, x);
#endif
}

// With the constant term first.
template <class... Rest>
FXCAST_INLINE Vector polynomial(Vector x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0)
    return splat(first);
  else
    return polynomial(x, rest...) * x + first;
}

// For |x| up to ln(2) / 2.
FXCAST_INLINE Vector small_expm1(Vector x) {
  return x + x * x * polynomial(x, 1 / 2.f, 1 / 6.f, 1 / 24.f, 1 / 120.f, 1 / 720.f, 1 / 5040.f);
}

FXCAST_INLINE Vector exp(Vector x) {
  constexpr uint32_t kOne = 127 << 23;
  const Reduced reduced = reduce(clamp(x, -104, 89));
  // In two factors, because the whole power may lie outside the normal numbers.
  const Mask exponent = (Mask)((Bits)reduced.power - kOne) >> 23, half = exponent >> 1;
  const Vector first = (Vector)(((Bits)half << 23) + kOne);
  const Vector second = (Vector)(((Bits)(exponent - half) << 23) + kOne);
  // A masked score is far below the range, and a product that underflows is slow.
  return times(small_expm1(reduced.remainder) * first + first, select(x < -104, Vector{}, second));
}

FXCAST_INLINE Vector expm1(Vector x) { return select(abs(x) < 0.34f, small_expm1(x), exp(x) - 1); }

// With x = 2^exponent * m and m near 1, log(m) is twice the series of atanh((m - 1) / (m + 1)).
FXCAST_INLINE Vector log(Vector x) {
  constexpr uint32_t kRootOfHalf = 0x3f3504f3;
  const Mask is_subnormal = x < 0x1p-126f;
  const Bits bits = (Bits)select(is_subnormal, x * 0x1p24f, x);
  const Mask exponent = (Mask)(bits - kRootOfHalf) >> 23;
  const Vector m = (Vector)(bits - ((Bits)exponent << 23)), s = (m - 1) / (m + 1);
  const Vector series = s * polynomial(s * s, 2, 2 / 3.f, 2 / 5.f, 2 / 7.f, 2 / 9.f);
  const Vector power = __builtin_convertvector(exponent - (is_subnormal & 24), Vector);
  const Vector special = select(x == 0, splat(-kInfinity), select(x > 0, x, splat(kNaN)));
  return select((x > 0) & (x < kInfinity), times(power, splat(0.693147181f)) + series, special);
}

// The quotient makes up for what the sum has rounded away.
FXCAST_INLINE Vector log1p(Vector x) {
  const Vector sum = 1 + x;
  return select((sum == 1) | (sum == kInfinity), x, log(sum) * (x / (sum - 1)));
}

// Taylor's series near zero, and beyond it formula 7.1.26 of Abramowitz and Stegun.
FXCAST_INLINE Vector erf(Vector x) {
  const Vector square = x * x, t = 1 / (1 + 0.3275911f * abs(x));
  const Vector series =
      polynomial(square, 1, -1 / 3.f, 1 / 10.f, -1 / 42.f, 1 / 216.f, -1 / 1320.f, 1 / 9360.f);
  const Vector tail =
      t * polynomial(t, 0.254829592f, -0.284496736f, 1.421413741f, -1.453152027f, 1.061405429f);
  const Vector far = 1 - tail * exp(-square);
  return select(square < 0.25f, 1.12837917f * x * series, select(x < 0, -far, far));
}

}  // namespace fxcast
