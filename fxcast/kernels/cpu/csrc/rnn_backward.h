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
  // Float32 `[rows, size]` for each direction. The first two are the same unless the cell is a GRU.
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
    for (BiasSums& sums : biases_) sums = {share.units.size, scratch_};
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
    for (Index bias = 0; bias < kBiases; ++bias)
      biases_[bias].copy_to(biases.from(bias * Cell::kGates, share_.units.start));
  }

 private:
  using BiasSums = RowSums<Cell::kGates>;

  // Gates without padding are one product, if a tile of their gradients stays in L1.
  static constexpr Index kMostJoinedDepth = 512;

  Rows step_rows(const std::vector<Matrix>& grads, Index turn) const {
    return share_.step_rows(rows_of(grads[share_.direction]), turn);
  }

  Rows saved_by_cell(Index turn) const {
    return share_.saved_rows(io_.saved, turn).from(0, share_.saved_by<Cell>().start);
  }

  // What a step's cell reads and writes.
  void foresee(Index turn, Upcoming& upcoming) const {
    const Index rows = share_.rows(turn);
    upcoming.add(share_.lines(io_.grad_output, turn).slice(1, share_.sequence_outputs()));
    upcoming.add(as_matrix(saved_by_cell(turn), rows, share_.saved_by<Cell>().size));
    for (Index bias = 0; bias < kBiases; ++bias) {
      const Rows grads = step_rows(bias ? io_.grad_from_hidden : io_.grad_from_input, turn);
      for (Index gate = 0; gate < Cell::kGates; ++gate) {
        const Rows own = grads.from(0, gate * layer_.hidden_size() + share_.units.start);
        upcoming.add(as_matrix(own, rows, share_.units.size));
      }
    }
  }

  void step(Index turn) {
    const Index rows = share_.rows(turn), first = share_.units.start;
    accumulate(share_.lines(io_.grad_output, turn).slice(1, share_.sequence_outputs()), hidden_);
    if (layer_.projects()) {
      Rows projected = step_rows(io_.grad_projected, turn);
      copy(hidden_, rows, share_.outputs.size, projected.from(0, share_.outputs.start));
      share_.barrier.meet();
      share_.barrier.will_read(projected, rows, layer_.output_size());
      to_unprojected_.multiply(projected, rows, {unprojected_, {}});
    }
    Rows saved = saved_by_cell(turn);
    Rows from_input = step_rows(io_.grad_from_input, turn);
    Rows from_hidden = step_rows(io_.grad_from_hidden, turn);
    for (Index start = 0; start < rows; start += BiasSums::kMostRows) {
      const Range some{start, std::min(BiasSums::kMostRows, rows - start)};
      for (Index row = start; row < some.end(); ++row)
        differentiate(saved[row], unprojected_[row], carried_[row], from_input[row] + first,
                      from_hidden[row] + first);
      for (Index bias = 0; bias < kBiases && !io_.grad_biases.empty(); ++bias)
        biases_[bias].add((bias ? from_hidden : from_input).from(start, first), some.size,
                          layer_.hidden_size());
    }
    share_.barrier.meet();
    share_.barrier.will_read(from_hidden, rows, Cell::kGates * layer_.hidden_size());
    Upcoming upcoming;
    if (rows > 1 && turn) foresee(turn - 1, upcoming);
    const bool backwards = turn % 2;
    for (Index i = 0; i < parts_; ++i) {
      const Index part = backwards ? parts_ - 1 - i : i;
      to_hidden_[part].multiply(from_hidden.from(0, part * layer_.hidden_size()), rows,
                                {hidden_, i ? hidden_ : Rows{}}, backwards, {}, &upcoming);
    }
  }

  void differentiate(const float* saved, const float* grad, float* carried, float* from_input,
                     float* from_hidden) const {
    const Index hidden_size = layer_.hidden_size();
    for_vectors(share_.units.size, [=](Lanes at) {
      Vector kept[Cell::kSaved], sums[Cell::kSums], past = load(carried + at.start);
      FXCAST_UNROLL
      for (Index i = 0; i < Cell::kSaved; ++i)
        kept[i] = at.load(saved_line<Cell::kSaved>(saved, at, i));
      Cell::backward(kept, load(grad + at.start), past, sums);
      store(carried + at.start, past);
      FXCAST_UNROLL
      for (Index gate = 0; gate < Cell::kGates; ++gate) {
        at.store(from_input + gate * hidden_size, sums[gate]);
        if (kDiffers) at.store(from_hidden + gate * hidden_size, sums[Cell::hidden_sum(gate)]);
      }
    });
  }

  const Layer& layer_;
  const LayerBackward& io_;
  const Share& share_;
  Scratch scratch_;
  Index parts_;  // Of `to_hidden_`.
  Factor to_hidden_[Cell::kGates], to_unprojected_;
  Rows hidden_, unprojected_, carried_;  // The gradients of these, for its own columns.
  BiasSums biases_[kBiases];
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
