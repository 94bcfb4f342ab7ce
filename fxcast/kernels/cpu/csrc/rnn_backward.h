// The sequential part of a recurrent layer's backward pass: the gradients of each step's products,
// and of the biases. Those of the input and the weights follow, each as one product over all steps.
#pragma once

#include "cells.h"
#include "layer.h"
#include "row_sums.h"

namespace fxcast {

// The layer's `hidden` and `cell` are here the gradients of its last state.
struct LayerBackward {
  View<3> saved, grad_output;
  View<3> grad_hidden, grad_cell;  // Of the first state.
  // `[rows, size]` for each direction, in float32 or bfloat16. The first two lie alike, and are the
  // same unless the cell is a GRU.
  std::vector<Matrix> grad_from_input, grad_from_hidden, grad_projected;
  std::vector<Line> grad_biases;  // For each direction, input and hidden; or none.
};

template <class Cell>
class BackwardShare {
 public:
  // Whether the hidden state's product and bias have other gradients than the input's.
  static constexpr bool kDiffers = Cell::kSums > Cell::kGates;
  static constexpr Index kBiases = kDiffers ? 2 : 1;

  BackwardShare(const Layer& layer, const LayerBackward& io, const Share& share)
      : layer_(layer), io_(io), share_(share) {
    auto factor = [&](const Weight& weight, Range own) {
      return Factor({weight.slice(1, own)}, share.all_rows(), scratch_);
    };
    const Weight* weights = layer.weights_of(share.direction);
    const Index depth = Cell::kGates * layer.hidden_size();
    const bool joins_gates = weights[1].size[0] == depth && depth <= kMostJoinedDepth;
    parts_ = joins_gates ? 1 : Cell::kGates;
    for (Index part = 0; part < parts_; ++part)
      to_hidden_[part] =
          factor(joins_gates ? weights[1] : layer.gate<Cell>(weights[1], part), share.outputs);
    hidden_ = unprojected_ = scratch_.zero_rows(share.batch(), share.outputs.size);
    carried_ = scratch_.zero_rows(share.batch(), share.units.size);
    biases_ = {share.units.size, scratch_};
    if (layer.projects()) {
      to_unprojected_ = factor(weights[2].slice(0, {0, layer.output_size()}), share.units);
      unprojected_ = scratch_.zero_rows(share.batch(), share.units.size);
    }
  }

  // `biases` gets the team's part of the biases' gradients, with a row for each gate of each.
  void run(Rows biases) {
    widen(share_.states(layer_.hidden, share_.outputs), hidden_);
    if (Cell::kHasCell) widen(share_.states(layer_.cell, share_.units), carried_);
    for (Index turn = layer_.steps.count(); turn--;) step(turn);
    if (Cell::kHasCell) narrow(carried_, share_.states(io_.grad_cell, share_.units));
    for (Index row = 0; !Cell::kHasCell && row < share_.batch(); ++row)
      for (Index unit = 0; unit < share_.units.size; ++unit)
        hidden_[row][unit] += carried_[row][unit];
    narrow(hidden_, share_.states(io_.grad_hidden, share_.outputs));
    const Rows totals = biases_.totals();
    for (Index bias = 0; bias < kBiases; ++bias)
      for (Index gate = 0; gate < Cell::kGates; ++gate)
        copy(totals.from(bias ? Cell::hidden_sum(gate) : gate), 1, share_.units.size,
             biases.from(bias * Cell::kGates + gate, share_.units.start));
  }

 private:
  // Whose part of the biases' gradients is summed in registers.
  static constexpr Index kRowsAtOnce = 32;

  // Gates without padding are one product, if a tile of their gradients stays in L1.
  static constexpr Index kMostJoinedDepth = 512;

  // The gradients of a step's products with the input, or with the hidden state.
  Matrix gate_gradients(Index turn, bool of_hidden) const {
    const auto& all = of_hidden ? io_.grad_from_hidden : io_.grad_from_input;
    return share_.step_lines(all[share_.direction], turn);
  }

  // Calls `body` with this share's columns of each gate of those.
  template <class Body>
  void for_own_gates(Index turn, Body body) const {
    for (Index bias = 0; bias < kBiases; ++bias) {
      const Matrix grads = gate_gradients(turn, bias);
      for (Index gate = 0; gate < Cell::kGates; ++gate)
        body(grads.slice(1, {gate * layer_.hidden_size() + share_.units.start, share_.units.size}));
    }
  }

  Rows saved_by_cell(Index turn) const {
    return share_.saved_rows(io_.saved, turn).from(0, share_.saved_by<Cell>().start);
  }

  // What a step's cell reads and writes.
  void foresee(Index turn, Upcoming& upcoming) const {
    const Index rows = share_.rows(turn);
    upcoming.add(share_.lines(io_.grad_output, turn).slice(1, share_.sequence_outputs()));
    upcoming.add(as_matrix(saved_by_cell(turn), rows, share_.saved_by<Cell>().size));
    for_own_gates(turn, [&](const Matrix& grads) { upcoming.add(grads); });
  }

  void step(Index turn) {
    const Index rows = share_.rows(turn);
    // A store that misses the cache would delay the arrival. Asking to write is slower on Zen 5.
    for_own_gates(turn, [&](const Matrix& grads) { share_.barrier.will_read(grads); });
    accumulate(share_.lines(io_.grad_output, turn).slice(1, share_.sequence_outputs()), hidden_);
    if (layer_.projects()) {
      const Matrix projected = share_.step_lines(io_.grad_projected[share_.direction], turn);
      narrow(hidden_, projected.slice(1, share_.outputs));
      share_.barrier.meet();
      share_.barrier.will_read(projected);
      to_unprojected_.multiply(projected, {unprojected_, {}});
    }
    const Matrix from_hidden = gate_gradients(turn, true);
    for (Index start = 0; start < rows; start += kRowsAtOnce) {
      const Range some{start, std::min(kRowsAtOnce, rows - start)};
      if (from_hidden.dtype == Dtype::bfloat16)
        differentiate<BFloat16>(turn, some);
      else
        differentiate<float>(turn, some);
    }
    share_.barrier.meet();
    share_.barrier.will_read(from_hidden);
    Upcoming upcoming(parts_ * to_hidden_[0].tile_steps(rows));
    if (rows > 1 && turn) foresee(turn - 1, upcoming);
    const bool backwards = turn % 2;
    const Index depth = from_hidden.size[1] / parts_;
    for (Index i = 0; i < parts_; ++i) {
      const Index part = backwards ? parts_ - 1 - i : i;
      to_hidden_[part].multiply(from_hidden.slice(1, {part * depth, depth}),
                                {hidden_, i ? hidden_ : Rows{}}, backwards, &upcoming);
    }
  }

  // Stores the gates' gradients as `T`. The biases get them before that rounds them.
  template <class T>
  void differentiate(Index turn, Range rows) {
    const Index hidden_size = layer_.hidden_size();
    const Rows saved = saved_by_cell(turn), grads = unprojected_, carried = carried_;
    const Matrix of_input = gate_gradients(turn, false), of_hidden = gate_gradients(turn, true);
    T *const from_input = of_input.as<T>(), *const from_hidden = of_hidden.as<T>();
    const Index stride = of_input.stride[0], first_unit = share_.units.start;
    for_vectors(share_.units.size, [=](Lanes at) {
      Vector totals[Cell::kSums] = {};
      for (Index row = rows.start; row < rows.end(); ++row) {
        Vector kept[Cell::kSaved], sums[Cell::kSums], past = load(carried[row] + at.start);
        FXCAST_UNROLL
        for (Index i = 0; i < Cell::kSaved; ++i)
          kept[i] = at.load(saved_line<Cell::kSaved>(saved[row], at, i));
        Cell::backward(kept, load(grads[row] + at.start), past, sums);
        store(carried[row] + at.start, past);
        FXCAST_UNROLL
        for (Index gate = 0; gate < Cell::kGates; ++gate) {
          const Index first = row * stride + gate * hidden_size + first_unit;
          at.store(from_input + first, sums[gate]);
          if (kDiffers) at.store(from_hidden + first, sums[Cell::hidden_sum(gate)]);
        }
        FXCAST_UNROLL
        for (Index i = 0; i < Cell::kSums; ++i) totals[i] += sums[i];
      }
      biases_.add(at, totals);
    });
    biases_.end_rows();
  }

  const Layer& layer_;
  const LayerBackward& io_;
  const Share& share_;
  Scratch scratch_;
  Index parts_;  // Of `to_hidden_`.
  Factor to_hidden_[Cell::kGates], to_unprojected_;
  Rows hidden_, unprojected_, carried_;  // The gradients of these, for its own columns.
  RowSums<Cell::kSums> biases_;
};

template <class Cell>
void rnn_backward(Index threads, const Layer& layer, const LayerBackward& io) {
  constexpr Index kBiases = BackwardShare<Cell>::kBiases;
  const Index size = layer.hidden_size(), team_rows = layer.directions() * kBiases * Cell::kGates;
  Scratch scratch;
  const Rows parts = scratch.rows(std::min(threads, layer.batch()) * team_rows, size);
  auto part = [&](Index team, Index direction, Index bias = 0) {
    return parts.from(team * team_rows + (direction * kBiases + bias) * Cell::kGates);
  };
  std::atomic<Index> teams{0};
  if (layer.batch() > 0)
    for_shares(threads, layer, [&](const Share& share) {
      BackwardShare<Cell>(layer, io, share).run(part(share.seat.team, share.direction));
      teams = share.seat.teams;
    });
  for (size_t i = 0; i < io.grad_biases.size(); ++i) {
    const Rows total{io.grad_biases[i].as<float>(), size};
    std::fill_n(total.data, Cell::kGates * size, 0.f);
    for (Index team = 0; team < teams; ++team)
      accumulate(as_matrix(part(team, i / 2, i % kBiases), Cell::kGates, size), total);
  }
}

}  // namespace fxcast
