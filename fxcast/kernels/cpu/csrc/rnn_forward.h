// A recurrent layer's forward pass.
#pragma once

#include "cells.h"
#include "layer.h"

namespace fxcast {

struct LayerForward {
  View<3> input;
  std::vector<Line> biases;  // For each direction, input and hidden; or none.
  View<3> output, last_hidden, last_cell;
  // [directions, rows, ...] in training: the hidden state that the step started from, then
  // `kSaved` values for each unit, then with a projection its input.
  View<3> saved;
};

template <class Cell>
class ForwardShare {
 public:
  // What the members of a team write for each other, by row of the batch. Steps alternate between
  // the two hidden states, so that one member may write while another still reads.
  struct Shared {
    Rows hidden[2], unprojected;
  };

  ForwardShare(const Layer& layer, const LayerForward& io, const Share& share, const Shared& shared)
      : layer_(layer), io_(io), share_(share), padded_(round_up(share.units.size, kPanel)) {
    for (int i : {0, 1}) hidden_[i] = share.own_rows(shared.hidden[i]);
    unprojected_ = share.own_rows(shared.unprojected);
    chunk_rows_ = std::max(share.batch(), std::min(kChunkRows, layer.steps.rows()));
    inputs_ = scratch_.rows(chunk_rows_, io.input.size[2]);
    sums_ = share.units.size % kLanes ? scratch_.zero_rows(chunk_rows_, Cell::kSums * padded_)
                                      : scratch_.rows(chunk_rows_, Cell::kSums * padded_);
    carried_ = scratch_.zero_rows(share.batch(), padded_);
    prepare_parameters();
  }

  void run() {
    for (Rows hidden : hidden_)
      widen(share_.states(layer_.hidden, share_.outputs), hidden.from(0, share_.outputs.start));
    widen(share_.states(Cell::kHasCell ? layer_.cell : layer_.hidden, share_.units), carried_);
    share_.barrier.arrive();
    for (Index turn = 0; turn < layer_.steps.count();) {
      const Index end = multiply_inputs(turn);
      for (Index row = 0; turn < end; row += share_.rows(turn++)) step(turn, sums_.from(row));
    }
    if (Cell::kHasCell) narrow(carried_, share_.states(io_.last_cell, share_.units));
  }

 private:
  // Enough rows to multiply at full speed, and few enough that their sums stay in cache.
  static constexpr Index kChunkRows = 20 * kTileRows;

  void prepare_parameters() {
    auto own = [](const Weight& weight, Range columns, Index depth) {
      return transposed(weight.slice(0, columns).slice(1, {0, depth}));
    };
    const Weight* weights = layer_.weights_of(share_.direction);
    Gate from_input[Cell::kGates], from_hidden[Cell::kGates];
    bias_ = {scratch_.zeros(Cell::kSums * padded_), 0};
    for (Index gate = 0; gate < Cell::kGates; ++gate) {
      from_input[gate] = {own(layer_.gate<Cell>(weights[0], gate), share_.units, io_.input.size[2]),
                          gate * padded_};
      from_hidden[gate] = {
          own(layer_.gate<Cell>(weights[1], gate), share_.units, layer_.output_size()),
          Cell::hidden_sum(gate) * padded_};
      if (io_.biases.empty()) continue;
      Range part{gate * layer_.hidden_size() + share_.units.start, share_.units.size};
      const Line* biases = &io_.biases[2 * share_.direction];
      accumulate(as_row(slice(biases[0], part)), bias_.from(0, from_input[gate].column));
      accumulate(as_row(slice(biases[1], part)), bias_.from(0, from_hidden[gate].column));
    }
    const Index rows = share_.all_rows();
    from_input_ = Factor(from_input, Cell::kGates, rows, scratch_);
    from_hidden_ = Factor(from_hidden, Cell::kGates, rows, scratch_);
    if (layer_.projects())
      projection_ = Factor({own(weights[2], share_.outputs, layer_.hidden_size())}, rows, scratch_);
  }

  // Starts the sums of as many steps as fit a chunk, and returns the first that did not.
  Index multiply_inputs(Index turn) {
    Index rows = 0;
    for (; turn < layer_.steps.count() && rows + share_.rows(turn) <= chunk_rows_; ++turn) {
      from_input_.gather(share_.lines(io_.input, turn), inputs_.from(rows));
      rows += share_.rows(turn);
    }
    from_input_.multiply_gathered(inputs_, rows, {sums_, bias_});
    const Index written = Cell::kGates * padded_, rest = Cell::kSums * padded_ - written;
    if (rest) copy(bias_.from(0, written), rows, rest, sums_.from(0, written));
    return turn;
  }

  // What follows this step's product in the caller's memory: results, and inputs a chunk ahead.
  void foresee(Index turn, Upcoming& upcoming) const {
    upcoming.add(share_.lines(io_.output, turn).slice(1, share_.sequence_outputs()));
    if (const Index rows = share_.rows(turn + 1); rows && io_.saved)
      for (Range part : {share_.outputs, share_.saved_by<Cell>()})
        upcoming.add(
            as_matrix(share_.saved_rows(io_.saved, turn + 1).from(0, part.start), rows, part.size));
    if (const Index later = turn + chunk_rows_ / share_.batch(); share_.rows(later))
      upcoming.add(share_.lines(io_.input, later));
  }

  void step(Index turn, Rows sums) {
    const Index rows = share_.rows(turn), continuing = share_.rows(turn + 1);
    const Rows hidden = hidden_[turn % 2], next = hidden_[1 - turn % 2];
    const Range outputs = share_.outputs;
    const Rows results = (layer_.projects() ? unprojected_ : next).from(0, share_.units.start);
    const Rows saved = share_.saved_rows(io_.saved, turn);
    const Rows saved_by_cell = saved.from(0, share_.saved_by<Cell>().start);
    auto apply_cell = [&](Range tile, Range units) {
      if (!saved.data) return activate<0>({sums, results}, tile, units);
      activate<Cell::kSaved>({sums, results, saved_by_cell}, tile, units);
    };
    const Barrier& barrier = share_.barrier;
    barrier.wait();
    barrier.will_read(hidden, rows, layer_.output_size());
    barrier.will_write(results, rows, share_.units.size);
    // A store that misses the cache would delay the arrival.
    if (saved.data) barrier.will_write(saved_by_cell, rows, Cell::kSaved * share_.units.size);
    Upcoming upcoming(from_hidden_.tile_steps(rows));
    if (rows > 1) foresee(turn, upcoming);
    from_hidden_.multiply(hidden, rows, {sums, sums}, turn % 2, apply_cell, &upcoming);
    barrier.arrive();
    if (saved.data)
      copy(hidden.from(0, outputs.start), rows, outputs.size, saved.from(0, outputs.start));
    if (layer_.projects()) {
      const Index first = layer_.output_size() + Cell::kSaved * layer_.hidden_size();
      if (saved.data)
        copy(results, rows, share_.units.size, saved.from(0, first + share_.units.start));
      barrier.wait();
      barrier.will_read(unprojected_, rows, layer_.hidden_size());
      projection_.multiply(unprojected_, rows, {next.from(0, outputs.start), {}});
      barrier.arrive();
    }
    narrow(next.from(0, outputs.start),
           share_.lines(io_.output, turn).slice(1, share_.sequence_outputs()));
    if (rows > continuing)
      narrow(next.from(continuing, outputs.start),
             share_.states(io_.last_hidden, outputs).slice(0, {continuing, rows - continuing}));
  }

  // A step's rows, from this share's first unit on.
  struct Tile {
    Rows sums, results, saved;
  };

  template <Index Saved>
  void activate(const Tile& tile, Range rows, Range units) const {
    const Index padded = padded_;
    auto own = [&](Rows all) { return all.from(rows.start, units.start); };
    const Rows sums = own(tile.sums), results = own(tile.results), carried = own(carried_);
    const Rows saved = tile.saved.from(rows.start, Saved * units.start);
    auto for_units = [=](auto body) {
      for_vectors(units.size, [=](Lanes at) {
        for (Index row = 0; row < rows.size; ++row)
          body(Units<Saved>{at, sums[row], carried[row], saved[row], padded}, results[row]);
      });
    };
    for_units([](const auto& some, float*) { Cell::begin(some); });
    for_units([](const auto& some, float* result) { some.put(result, Cell::finish(some)); });
  }

  const Layer& layer_;
  const LayerForward& io_;
  const Share& share_;
  const Index padded_;  // Its units, in whole panels.
  Index chunk_rows_;
  Scratch scratch_;
  Factor from_input_, from_hidden_, projection_;
  Rows bias_, inputs_, sums_, carried_, hidden_[2], unprojected_;
};

template <class Cell>
void rnn_forward(Index threads, const Layer& layer, const LayerForward& io) {
  if (layer.batch() == 0) return;
  Scratch scratch;
  typename ForwardShare<Cell>::Shared shared[2];
  for (Index direction = 0; direction < layer.directions(); ++direction) {
    for (Rows& hidden : shared[direction].hidden)
      hidden = scratch.rows(layer.batch(), layer.output_size());
    shared[direction].unprojected =
        scratch.rows(layer.batch() * layer.projects(), layer.hidden_size());
  }
  for_shares(threads, layer, [&](const Share& share) {
    ForwardShare<Cell>(layer, io, share, shared[share.direction]).run();
  });
}

}  // namespace fxcast
