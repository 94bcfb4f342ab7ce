// A recurrent layer's operands, and each thread's share of them: some rows and hidden units.
#pragma once

#include <vector>

#include "factor.h"
#include "teams.h"

namespace fxcast {

// Where each step's rows are, when all steps lie end to end.
class Steps {
 public:
  Steps(Index steps, Index batch, const Line& batch_sizes) : starts_(1, 0) {
    if (batch_sizes) steps = batch_sizes.size[0];
    for (Index step = 0; step < steps; ++step) {
      Index size = batch_sizes ? batch_sizes.as<int64_t>()[step * batch_sizes.stride[0]] : batch;
      starts_.push_back(starts_.back() + size);
    }
  }

  Index count() const { return starts_.size() - 1; }
  Index rows() const { return starts_.back(); }
  Range operator[](Index step) const { return {starts_[step], starts_[step + 1] - starts_[step]}; }

 private:
  std::vector<Index> starts_;
};

struct Layer {
  Steps steps;
  bool is_packed;
  View<3> hidden, cell;         // [directions, batch, size]
  std::vector<Weight> weights;  // For each direction: input, hidden, and perhaps projection.

  Index directions() const { return hidden.size[0]; }
  Index batch() const { return hidden.size[1]; }
  Index output_size() const { return hidden.size[2]; }
  Index hidden_size() const { return projects() ? cell.size[2] : output_size(); }
  bool projects() const { return Index(weights.size()) == 3 * directions(); }
  const Weight* weights_of(Index direction) const { return &weights[direction * (2 + projects())]; }

  // A gate's rows of an input or hidden weight. If it is packed, each gate is padded.
  template <class Cell>
  Weight gate(const Weight& weight, Index index) const {
    return weight.slice(0, {index * (weight.size[0] / Cell::kGates), hidden_size()});
  }
};

// One thread's part of one direction.
class Share {
 public:
  const Index direction;
  const Seat seat;
  const Range units, outputs;  // Its part of hidden_size, and of output_size.
  const Barrier& barrier;

  Share(const Layer& layer, Index direction, Seat seat, const Barrier& barrier)
      : direction(direction),
        seat(seat),
        units(split(layer.hidden_size(), seat.members, seat.member, kPanel)),
        outputs(split(layer.output_size(), seat.members, seat.member, kPanel)),
        barrier(barrier),
        layer_(layer),
        block_(split(layer.batch(), seat.teams, seat.team)),
        first_row_(layer.is_packed ? seat.team : block_.start),
        row_stride_(layer.is_packed ? seat.teams : 1) {}

  // A team takes a block of the batch, or if packed every few rows, to share the lengths evenly.
  // `turn` counts the steps in this direction's order.
  Index batch() const { return own(layer_.batch()); }
  Index all_rows() const { return ceil_div(layer_.steps.rows(), seat.teams); }
  Index rows(Index turn) const {
    return turn < layer_.steps.count() ? own(layer_.steps[step(turn)].size) : 0;
  }

  // The team's rows among those of the batch.
  Rows own_rows(Rows all) const { return {all[first_row_], all.stride * row_stride_}; }

  // Its rows of a step, where all steps lie end to end.
  Matrix step_lines(const Matrix& all, Index turn) const {
    return own_lines(all, {layer_.steps[step(turn)].start, rows(turn)});
  }

  // Its rows of a step of `[steps, batch, size]`, or of `[1, rows, size]` when packed.
  Matrix lines(const View<3>& sequence, Index turn) const {
    if (layer_.is_packed) return step_lines(sequence[0], turn);
    return own_lines(sequence[step(turn)], {0, rows(turn)});
  }

  Matrix states(const View<3>& state, Range columns) const {
    return own_lines(state[direction], {0, batch()}).slice(1, columns);
  }

  // Its rows of a step of what forward saves, if that saves anything.
  Rows saved_rows(const View<3>& saved, Index turn) const {
    return saved ? rows_of(step_lines(saved[direction], turn)) : Rows{};
  }

  // Its columns of what forward saves, after the hidden state.
  template <class Cell>
  Range saved_by() const {
    return {layer_.output_size() + Cell::kSaved * units.start, Cell::kSaved * units.size};
  }

  // Its columns of a sequence that has the directions side by side.
  Range sequence_outputs() const {
    return {direction * layer_.output_size() + outputs.start, outputs.size};
  }

 private:
  Index step(Index turn) const { return direction ? layer_.steps.count() - 1 - turn : turn; }
  Index own(Index batch) const {
    return layer_.is_packed ? ceil_div(batch - seat.team, seat.teams) : block_.size;
  }
  Matrix own_lines(const Matrix& all, Range range) const {
    const Line first = all[range.start + first_row_];
    return {first.data,
            all.dtype,
            {range.size, all.size[1]},
            {all.stride[0] * row_stride_, all.stride[1]}};
  }

  const Layer& layer_;
  Range block_;
  Index first_row_, row_stride_;
};

// Calls `body(share)` for every share of the layer.
FXCAST_OUT_OF_LINE void for_shares(Index threads, const Layer& layer, Callback<const Share&> body) {
  const Weight &input = layer.weights[0], &hidden = layer.weights[1];
  const Index elements = hidden.size[0] * hidden.size[1];
  const double work = 1.0 * layer.directions() * layer.steps.rows() * input.size[0] *
                      (input.size[1] + layer.output_size());
  const Recurrence recurrence{layer.directions(),
                              layer.steps.count(),
                              layer.batch(),
                              layer.hidden_size(),
                              elements,
                              elements * element_size(hidden.dtype),
                              work};
  for_seats(threads, recurrence, [&](Index direction, Seat seat, const Barrier& barrier) {
    body(Share(layer, direction, seat, barrier));
  });
}

}  // namespace fxcast
