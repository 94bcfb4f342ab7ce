// A recurrent layer's operands, and how its work is shared between threads.
//
// Directions and rows of the batch are independent, so each team of threads takes some of them
// and never waits for another team. Within a team each member takes some of the hidden units,
// keeps their weights in its own cache, and meets the others once a step.
#pragma once

#include <vector>

#include "factor.h"
#include "threads.h"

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
  const Range units, outputs;  // Its part of hidden_size, and of output_size.

  struct Seat {
    Index team, teams, member, members;
  };

  Share(const Layer& layer, Index direction, Seat seat, Barrier& barrier, const Worker& worker)
      : direction(direction),
        units(split(layer.hidden_size(), seat.members, seat.member, kPanel)),
        outputs(split(layer.output_size(), seat.members, seat.member, kPanel)),
        layer_(layer),
        seat_(seat),
        block_(split(layer.batch(), seat.teams, seat.team)),
        first_row_(layer.is_packed ? seat.team : block_.start),
        row_stride_(layer.is_packed ? seat.teams : 1),
        barrier_(barrier),
        worker_(worker) {}

  void meet() const { barrier_.wait(seat_.members, worker_); }

  // Also asks for all that the others wrote, which a product would wait for line by line.
  void meet(Rows written, Index rows, Index size) const {
    meet();
    for (Index row = 0; seat_.members > 1 && row < std::min(rows, kTileRows); ++row)
      prefetch({reinterpret_cast<char*>(written[row]), Dtype::float32, {size}, {1}});
  }

  // A team takes a block of the batch, or if packed every few rows, to share the lengths evenly.
  // `row` counts the team's own, and `turn` the steps in this direction's order.
  Index batch_row(Index row) const { return first_row_ + row * row_stride_; }
  Index batch() const { return own(layer_.batch()); }
  Index all_rows() const { return ceil_div(layer_.steps.rows(), seat_.teams); }
  Index rows(Index turn) const {
    return turn < layer_.steps.count() ? own(layer_.steps[step(turn)].size) : 0;
  }
  Index flat_row(Index turn, Index row) const {
    return layer_.steps[step(turn)].start + batch_row(row);
  }

  // The team's rows among `all`, from `first` on.
  Rows own_rows(Rows all, Index first = 0) const {
    return {all[first + first_row_], all.stride * row_stride_};
  }
  Rows step_rows(Rows all, Index turn) const {
    return own_rows(all, layer_.steps[step(turn)].start);
  }

  // A row of `[steps, batch, size]`, or of `[1, rows, size]` when packed.
  Line line(const View<3>& sequence, Index turn, Index row) const {
    return layer_.is_packed ? sequence[0][flat_row(turn, row)]
                            : sequence[step(turn)][batch_row(row)];
  }

  Line state(const View<3>& state, Index row, Range part) const {
    return slice(state[direction][batch_row(row)], part);
  }

  // Its columns of a sequence that has the directions side by side.
  Range sequence_outputs() const {
    return {direction * layer_.output_size() + outputs.start, outputs.size};
  }

 private:
  Index step(Index turn) const { return direction ? layer_.steps.count() - 1 - turn : turn; }
  Index own(Index batch) const {
    return layer_.is_packed ? ceil_div(batch - seat_.team, seat_.teams) : block_.size;
  }

  const Layer& layer_;
  Seat seat_;
  Range block_;
  Index first_row_, row_stride_;
  Barrier& barrier_;
  const Worker& worker_;
};

// Each of `sides` directions that run at once has `count` teams.
struct Teams {
  Index sides, count, members;

  Index threads() const { return sides * count * members; }
};

inline Teams form_teams(const Layer& layer, Index all_threads) {
  // Three threads do better to take the directions one after the other than to leave one idle.
  const Index sides = all_threads == 1 || all_threads == 3 ? 1 : layer.directions();
  const Index threads = all_threads / sides;
  // A member's step must outweigh the meeting that ends it.
  constexpr Index kLeastStepWork = 1 << 14;
  // Every team reads all the weights. That is cheap if they fit L2, if they fit L3 and serve a
  // whole tile of rows for many steps, or if it has many rows.
  constexpr Index kInL2 = 384 << 10, kInL3 = 2 << 20, kManySteps = 24, kManyRows = 24;
  const Weight& weight = layer.weights[1];
  const Index elements = weight.size[0] * weight.size[1];
  const Index bytes = elements * element_size(weight.dtype);
  Index least_rows = kManyRows;
  if (bytes <= kInL3 && layer.steps.count() >= kManySteps) least_rows = kTileRows;
  if (bytes <= kInL2) least_rows = kDotRows;
  const Index cheap_teams = layer.batch() / least_rows;
  Teams best{sides, 1, 1};
  for (Index count = 1; count <= std::min(threads, layer.batch()); ++count) {
    Index most = std::min(ceil_div(layer.hidden_size(), kPanel),
                          elements * (layer.batch() / count) / kLeastStepWork);
    Index members = std::clamp<Index>(most, 1, threads / count);
    Index gain = count * members - best.count * best.members;
    if (gain > 0 || (gain == 0 && count <= cheap_teams)) best = {sides, count, members};
  }
  return best;
}

// Calls `body(share)` for every share of the layer.
template <class Body>
void for_shares(Index threads, const Layer& layer, Body body) {
  const Weight& weight = layer.weights[0];
  const double work = 1.0 * layer.directions() * layer.steps.rows() * weight.size[0] *
                      (weight.size[1] + layer.output_size());
  // Threads that must meet cost twice as much to wake as those of a product.
  const Index wanted = form_teams(layer, useful_threads(threads, work / 2)).threads();
  std::vector<Barrier> barriers(2 * wanted);
  const bool is_crowded = wanted > 1 && layer.steps.count() > 1 && wanted > usable_cores();
  for (Barrier& barrier : barriers) barrier.set_crowded(is_crowded);
  parallel(threads, wanted, [&](const Worker& worker) {
    const Teams teams = form_teams(layer, worker.count);  // The system may have given fewer.
    const Index sides = teams.sides;
    const Index place = worker.index / sides, team = place / teams.members;
    if (team >= teams.count) return;
    Share::Seat seat{team, teams.count, place % teams.members, teams.members};
    for (Index direction = worker.index % sides; direction < layer.directions(); direction += sides)
      body(Share(layer, direction, seat, barriers[2 * team + direction], worker));
  });
}

inline Rows rows_of(const Matrix& matrix) { return {matrix.as<float>(), matrix.stride[0]}; }

}  // namespace fxcast
