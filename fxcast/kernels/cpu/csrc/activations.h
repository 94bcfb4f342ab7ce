// Activations good to a few units in the last place. They keep NaN, and reach their limits exactly.
#pragma once

#include "vector.h"

namespace fxcast {

// exp(x) = power * exp(remainder), where power is a power of two.
struct Reduced {
  Vector power, remainder;
};

// For x from -87 to 89. At the top of that range, power is infinite. If it `IsRough`, the error of
// the remainder grows with x.
template <bool IsRough = false>
FXCAST_INLINE Reduced reduce(Vector x) {
  constexpr float kLog2E = 1.44269504f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  // Adding this rounds to an integer, and leaves it in the low bits with the exponent's bias.
  constexpr float kRounder = 0x1.8p23f + 127;
  Vector shifted = x * kLog2E + kRounder, exponent = shifted - kRounder;
  return {(Vector)((Bits)shifted << 23), IsRough ? x - exponent * (kLn2High + kLn2Low)
                                                 : x - exponent * kLn2High - exponent * kLn2Low};
}

// Pade's exp(r) = (even + r * odd) / (even - r * odd), within 7e-9 for |r| <= ln(2) / 2. Both
// activations divide anyway, so this takes half the arithmetic of a polynomial.
struct Fraction {
  Vector odd, numerator, denominator;
};

FXCAST_INLINE Fraction exponential(Vector r) {
  Vector even = r * r + 10.f, odd = even * (1.f / 12) + 25.f / 6;
  return {odd, even + r * odd, even - r * odd};
}

// The sigmoid in two stages, for a loop that is too long a chain to overlap its iterations.
FXCAST_INLINE Reduced begin_sigmoid(Vector x) { return reduce(-clamp(x, -89, 87)); }

FXCAST_INLINE Vector finish_sigmoid(Reduced begun) {
  Fraction rest = exponential(begun.remainder);
  return rest.denominator / (begun.power * rest.numerator + rest.denominator);
}

FXCAST_INLINE Vector sigmoid(Vector x) { return finish_sigmoid(begin_sigmoid(x)); }

// (exp(2x) - 1) / (exp(2x) + 1). The numerator keeps its relative accuracy near zero, and no
// rounding takes it beyond the denominator.
FXCAST_INLINE Vector tanh(Vector x) {
  auto [power, remainder] = reduce<true>(clamp(x + x, -20, 20));
  Fraction rest = exponential(remainder);
  Vector less_one = (power * 0.5f - 0.5f) * rest.numerator + remainder * rest.odd;
  return less_one / (power * rest.numerator - less_one);
}

FXCAST_INLINE Vector relu(Vector x) { return select(x < 0.f, Vector{}, x); }

// The derivatives, from the activation's own result.
FXCAST_INLINE Vector sigmoid_slope(Vector y) { return y * (1.f - y); }
FXCAST_INLINE Vector tanh_slope(Vector y) { return 1.f - y * y; }

}  // namespace fxcast
