// The equations of each kind of cell, forward and backward, on one vector of units.
//
// A cell reads `kSums` sums per unit. Gate g of the input's product is added to sum g, and gate g
// of the hidden state's product to sum `hidden_sum(g)`. `carried` is the one value of a unit's
// past that it reads directly: an LSTM's cell, or a GRU's hidden state.
#pragma once

#include "activations.h"

namespace fxcast {

struct Lstm {
  static constexpr Index kGates = 4, kSums = 4, kSaved = 5;
  static constexpr bool kHasCell = true;
  static constexpr Index hidden_sum(Index gate) { return gate; }

  static Vector forward(const Vector* sums, Vector& carried, Vector* saved) {
    Vector admit = saved[0] = sigmoid(sums[0]), forget = saved[1] = sigmoid(sums[1]);
    Vector candidate = saved[2] = tanh(sums[2]), emit = saved[3] = sigmoid(sums[3]);
    saved[4] = carried;
    carried = forget * carried + admit * candidate;
    return emit * tanh(carried);
  }

  static void backward(const Vector* saved, Vector grad, Vector& grad_carried, Vector* grad_sums) {
    Vector admit = saved[0], forget = saved[1], candidate = saved[2], emit = saved[3];
    Vector cell = saved[4], squashed = tanh(forget * cell + admit * candidate);
    Vector grad_cell = grad_carried + grad * emit * tanh_slope(squashed);
    grad_sums[0] = grad_cell * candidate * sigmoid_slope(admit);
    grad_sums[1] = grad_cell * cell * sigmoid_slope(forget);
    grad_sums[2] = grad_cell * admit * tanh_slope(candidate);
    grad_sums[3] = grad * squashed * sigmoid_slope(emit);
    grad_carried = grad_cell * forget;
  }
};

struct Gru {
  static constexpr Index kGates = 3, kSums = 4, kSaved = 5;
  static constexpr bool kHasCell = false;
  static constexpr Index hidden_sum(Index gate) { return gate == 2 ? 3 : gate; }

  static Vector forward(const Vector* sums, Vector& carried, Vector* saved) {
    Vector reset = saved[0] = sigmoid(sums[0]), keep = saved[1] = sigmoid(sums[1]);
    Vector candidate = saved[2] = tanh(sums[2] + reset * sums[3]);
    saved[3] = sums[3];
    saved[4] = carried - candidate;
    return carried = candidate + keep * saved[4];
  }

  static void backward(const Vector* saved, Vector grad, Vector& grad_carried, Vector* grad_sums) {
    Vector reset = saved[0], keep = saved[1], candidate = saved[2];
    Vector from_hidden = saved[3], difference = saved[4];
    grad += grad_carried;
    grad_sums[2] = grad * (1.f - keep) * tanh_slope(candidate);
    grad_sums[3] = grad_sums[2] * reset;
    grad_sums[0] = grad_sums[2] * from_hidden * sigmoid_slope(reset);
    grad_sums[1] = grad * difference * sigmoid_slope(keep);
    grad_carried = grad * keep;
  }
};

template <bool IsRelu>
struct Plain {
  static constexpr Index kGates = 1, kSums = 1, kSaved = 1;
  static constexpr bool kHasCell = false;
  static constexpr Index hidden_sum(Index gate) { return gate; }

  static Vector forward(const Vector* sums, Vector&, Vector* saved) {
    return saved[0] = IsRelu ? relu(sums[0]) : tanh(sums[0]);
  }

  static void backward(const Vector* saved, Vector grad, Vector&, Vector* grad_sums) {
    grad_sums[0] = IsRelu ? select(saved[0] <= 0.f, Vector{}, grad) : grad * tanh_slope(saved[0]);
  }
};

}  // namespace fxcast
