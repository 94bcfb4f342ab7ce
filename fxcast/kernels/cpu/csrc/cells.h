// The equations of each kind of cell, forward and backward, on one vector of units.
//
// A cell reads `kSums` sums per unit. Gate g of the input's product is added to sum g, and gate g
// of the hidden state's product to sum `hidden_sum(g)`. `carried` is the one value of a unit's
// past that it reads directly: an LSTM's cell, or a GRU's hidden state.
//
// Forward is `begin` for many units and then `finish`. In one loop, activations that wait for each
// other would keep the next units from starting, which takes 30% longer on Zen 3.
#pragma once

#include "activations.h"

namespace fxcast {

// Where a vector of units saves value `i` of `Count`, for its `load` and `store`. Its values lie
// together, so that a thread's share of a row is one run, away from the other threads' prefetchers.
template <Index Count, class T>
T* saved_line(T* row, Lanes at, Index i) {
  return row + (Count - 1) * at.start + i * at.count;
}

// Where a vector of units keeps its values in a forward step. What stores a value returns it too.
// Only `saved` has a ragged end. Other rows are padded, and threads share them by whole panels.
template <Index Saved>
struct Units {
  Lanes at;
  float *sums, *past, *saved;
  Index stride;  // Of the sums.

  Vector sum(Index i) const { return load(sums + i * stride + at.start); }
  Vector carried() const { return load(past + at.start); }

  Vector replace_sum(Index i, Vector value) const { return put(sums + i * stride, value); }
  Vector carry(Vector value) const { return put(past, value); }
  Vector save(Index i, Vector value) const {
    if (Saved) at.store(saved_line<Saved>(saved, at, i), value);
    return value;
  }

  Vector put(float* line, Vector value) const { return store(line + at.start, value), value; }
};

struct Lstm {
  static constexpr Index kGates = 4, kSums = 4, kSaved = 5;
  static constexpr bool kHasCell = true;
  static constexpr Index hidden_sum(Index gate) { return gate; }

  template <class Units>
  static void begin(const Units& units) {
    Vector admit = units.save(0, sigmoid(units.sum(0)));
    Vector forget = units.save(1, sigmoid(units.sum(1)));
    Vector candidate = units.save(2, tanh(units.sum(2)));
    units.carry(forget * units.save(4, units.carried()) + admit * candidate);
  }

  template <class Units>
  static Vector finish(const Units& units) {
    return units.save(3, sigmoid(units.sum(3))) * tanh(units.carried());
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

  template <class Units>
  static void begin(const Units& units) {
    Vector reset = units.save(0, sigmoid(units.sum(0)));
    units.replace_sum(1, units.save(1, sigmoid(units.sum(1))));
    units.replace_sum(2, units.sum(2) + reset * units.save(3, units.sum(3)));
  }

  template <class Units>
  static Vector finish(const Units& units) {
    Vector keep = units.sum(1), candidate = units.save(2, tanh(units.sum(2)));
    return units.carry(candidate + keep * units.save(4, units.carried() - candidate));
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

  template <class Units>
  static void begin(const Units&) {}

  template <class Units>
  static Vector finish(const Units& units) {
    return units.save(0, IsRelu ? relu(units.sum(0)) : tanh(units.sum(0)));
  }

  static void backward(const Vector* saved, Vector grad, Vector&, Vector* grad_sums) {
    grad_sums[0] = IsRelu ? select(saved[0] <= 0.f, Vector{}, grad) : grad * tanh_slope(saved[0]);
  }
};

}  // namespace fxcast
