// Activations good to a few units in the last place. They keep NaN, and reach their limits exactly.
#pragma once

#include "vector.h"

namespace fxcast {

// exp(x) = power * exp(remainder), where power is a power of two.
struct Reduced {
  Vector power, remainder;
};

// For x from -87 to 89. At the top of that range, power is infinite.
FXCAST_INLINE Reduced reduce(Vector x) {
  constexpr float kLog2E = 1.44269504f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  // Adding this rounds to an integer, and leaves it in the low bits with the exponent's bias.
  constexpr float kRounder = 0x1.8p23f + 127;
  Vector shifted = x * kLog2E + kRounder, exponent = shifted - kRounder;
  return {(Vector)((Bits)shifted << 23), x - exponent * kLn2High - exponent * kLn2Low};
}

// Taylor's series, whose first missing term is under 6e-9 for |r| <= ln(2) / 2.
FXCAST_INLINE Vector exp_less_one(Vector r) {
  Vector square = r * r;
  Vector tail = (r * (1.f / 5040) + 1.f / 720) * square + (r * (1.f / 120) + 1.f / 24);
  tail = tail * square + (r * (1.f / 6) + 1.f / 2);
  return tail * square + r;
}

// The sigmoid in two stages, for a loop that is too long a chain to overlap its iterations.
FXCAST_INLINE Reduced begin_sigmoid(Vector x) { return reduce(clamp(-x, -87, 89)); }

FXCAST_INLINE Vector sigmoid_denominator(Reduced begun) {
  return begun.power * (1.f + exp_less_one(begun.remainder)) + 1.f;
}

FXCAST_INLINE Vector sigmoid(Vector x) { return 1.f / sigmoid_denominator(begin_sigmoid(x)); }

// Through exp(2x) - 1, which unlike exp(2x) keeps its relative accuracy near zero.
FXCAST_INLINE Vector tanh(Vector x) {
  auto [power, remainder] = reduce(clamp(x + x, -20, 20));
  Vector less_one = power * exp_less_one(remainder) + (power - 1.f);
  return less_one / (less_one + 2.f);
}

FXCAST_INLINE Vector relu(Vector x) { return select(x < 0.f, Vector{}, x); }

// The derivatives, from the activation's own result.
FXCAST_INLINE Vector sigmoid_slope(Vector y) { return y * (1.f - y); }
FXCAST_INLINE Vector tanh_slope(Vector y) { return 1.f - y * y; }

}  // namespace fxcast
