// Runs a generated scan: shares its rows between threads, gives it memory, and does its products.
#pragma once

#include <vector>

#include "factor.h"
#include "frame.h"
#include "teams.h"

namespace fxcast {

struct GeneratedScan {
  const Program& program;
  std::vector<View<4>> operands;  // [steps, rows, parts, size]
  std::vector<Weight> weights;    // [depth, columns]
  Index steps;
  bool is_reversed;

  Index rows() const { return operands[0].size[1]; }
  Index parts() const { return operands[0].size[2]; }
};

// Room for `rows` rows of a buffer. A product's operands have `height` lines in a row, evenly
// spaced.
inline Slot new_slot(Scratch& scratch, Index rows, Index size, Index height = 1, Index copies = 1) {
  const Rows room = height == 1 ? scratch.rows(copies * rows, size)
                                : Rows{scratch.allocate(copies * rows * size), size};
  const Index stride = room.stride * sizeof(float);
  return {reinterpret_cast<char*>(room.data), (copies - 1) * rows * stride, stride};
}

// The left operands and the sums of the products, under the numbers of their buffers.
inline std::vector<Slot> product_slots(const Program& program, Index rows, Index copies,
                                       Scratch& scratch) {
  std::vector<Slot> slots(program.buffer_count);
  for (Index i = 0; i < program.product_count; ++i) {
    const Program::Product& product = program.products[i];
    slots[product.left] =
        new_slot(scratch, rows, program.buffers[product.left].size, product.height, copies);
    slots[product.sums] =
        new_slot(scratch, rows, program.buffers[product.sums].size, product.height, copies);
  }
  return slots;
}

// The members of a team share out the columns of each product. This is how they share all else.
enum class Sharing {
  units,  // Each keeps its own sums, and they meet before a product.
  rows,   // They meet before a product and after it.
  none,   // Each repeats it all, and they meet after a product.
};

inline Sharing choose_sharing(const Program& program, Index rows, Index members) {
  const Index largest_share = ceil_div(program.units, members * kPanel) * kPanel;
  const bool is_even = 8 * largest_share * members <= 9 * program.units;
  if (members > 1 && program.units && is_even) return Sharing::units;
  return rows >= members ? Sharing::rows : Sharing::none;
}

// One thread's way through all steps of some rows.
class ScanShare final : public Frame {
 public:
  struct Team {
    Seat seat{0, 1, 0, 1};
    Barrier barrier;
    const Slot* shared = nullptr;  // `product_slots` for the whole batch.
  };

  // The team has `all_rows`, and is given up to `most_rows` at a time.
  ScanShare(const GeneratedScan& scan, const Team& team, Index all_rows, Index most_rows)
      : scan_(scan),
        program_(scan.program),
        team_(team),
        sharing_(choose_sharing(program_, all_rows, team.seat.members)) {
    steps = scan.steps;
    units =
        sharing_ == Sharing::units ? share_of(program_.units, kPanel) : Range{0, program_.units};
    own_ = product_slots(program_, most_rows, 1, scratch_);
    for (Index i = 0; i < program_.buffer_count; ++i) {
      const auto [role, size] = program_.buffers[i];
      if (role == Role::state || role == Role::kept) own_[i] = new_slot(scratch_, most_rows, size);
      if (role == Role::total || role == Role::temporary || (role == Role::output && !writes()))
        own_[i] = {reinterpret_cast<char*>(scratch_.allocate(size)), 0, 0};
    }
    for (Index i = 0; i < program_.product_count; ++i) prepare(program_.products[i], all_rows);
  }

  void run(Range block, Index part) {
    const Range own = sharing_ == Sharing::rows ? share_of(block.size) : Range{0, block.size};
    const Range batch{block.start + own.start, own.size};
    block_rows_ = block.size, first_ = own.start, rows = own.size;
    slots_ = own_;
    for (Index i = 0; i < program_.buffer_count; ++i) {
      const Role role = program_.buffers[i].role;
      if (role == Role::input || (role == Role::output && writes()))
        slots_[i] = operand_slot(scan_.operands[i].select(2, part).slice(1, batch));
      if (is_shared(role)) {
        slots_[i] = team_.shared[i];
        slots_[i].data += batch.start * slots_[i].row_stride;
      }
    }
    slots = slots_.data();
    for_states(batch, part, [](const Line& state, float* own) { widen(state, own); });
    program_.run(*this);
    if (writes())
      for_states(batch, part, [](const Line& state, float* own) { narrow(own, state); });
  }

  void multiply(Index stage, Index step) override {
    const Barrier& barrier = team_.barrier;
    const bool shares_left = is_shared(Role::left), shares_sums = is_shared(Role::sums);
    if (shares_left) barrier.meet();
    for_products(stage, step, [&](Index i, const auto& product, Rows left, Rows sums) {
      const Index lines = block_rows_ * product.height;
      const Range own = columns_[i];
      if (own.size == 0) return;
      if (shares_left) barrier.will_read(left, lines, product.depth);
      if (shares_sums) barrier.will_write(sums.from(0, own.start), lines, own.size);
      factors_[i].multiply(left, lines, {sums.from(0, own.start), {}}, step % 2);
    });
    if (!shares_sums) return;
    barrier.meet();
    for_products(stage, step, [&](Index, const auto& product, Rows, Rows sums) {
      barrier.will_read(sums.from(first_ * product.height), rows * product.height, product.columns);
    });
  }

 private:
  Range share_of(Index size, Index unit = 1) const {
    return split(size, team_.seat.members, team_.seat.member, unit);
  }

  bool writes() const { return sharing_ != Sharing::none || team_.seat.member == 0; }

  bool is_shared(Role role) const {
    return team_.seat.members > 1 && ((role == Role::left && sharing_ != Sharing::none) ||
                                      (role == Role::sums && sharing_ != Sharing::units));
  }

  // The size of the runs that `size` values fall into, in each of which it has the same share.
  Index run_size(Index size) const { return sharing_ == Sharing::units ? program_.units : size; }

  void prepare(const Program::Product& product, Index all_rows) {
    const Weight weight = scan_.weights[product.weight].slice(0, {0, product.depth});
    const Index run = run_size(product.columns);
    const Range own = columns_.emplace_back(share_of(run, kPanel));
    std::vector<Gate> gates;
    for (Index first = 0; first < product.columns; first += run)
      gates.push_back({weight.slice(1, {first + own.start, own.size}), first});
    factors_.emplace_back(gates.data(), gates.size(), steps * all_rows * product.height, scratch_);
  }

  // Calls `body(index, product, left, sums)` for those that end a stage, with the team's rows.
  template <class Body>
  void for_products(Index stage, Index step, Body body) const {
    for (Index i = 0; i < program_.product_count; ++i) {
      const Program::Product& product = program_.products[i];
      auto lines = [&](Index buffer) {
        const Slot& slot = slots_[buffer];
        return Rows{slot.at<float>(step % 2, -first_), slot.row_stride / 4 / product.height};
      };
      if (product.stage == stage) body(i, product, lines(product.left), lines(product.sums));
    }
  }

  Slot operand_slot(const View<3>& operand) const {
    const Index bytes = element_size(operand.dtype), stride = operand.stride[0] * bytes;
    if (!scan_.is_reversed) return {operand.data, stride, operand.stride[1] * bytes};
    return {operand.data + (scan_.steps - 1) * stride, -stride, operand.stride[1] * bytes};
  }

  // The rows add to one total, which is that of the first.
  template <class Body>
  void for_states(Range batch, Index part, Body body) const {
    for (Index i = 0; i < program_.buffer_count; ++i) {
      const Role role = program_.buffers[i].role;
      const Index most = role == Role::state ? batch.size : role == Role::total;
      for (Index row = 0; row < std::min(most, batch.size); ++row) {
        const Line state = scan_.operands[i][0][batch.start + row][part];
        const Index run = run_size(state.size[0]);
        const Range own = sharing_ == Sharing::units ? units : Range{0, run};
        for (Index first = own.start; first < state.size[0]; first += run)
          body(state.slice(0, {first, own.size}), slots_[i].at<float>(0, row) + first);
      }
    }
  }

  const GeneratedScan& scan_;
  const Program& program_;
  const Team team_;
  const Sharing sharing_;
  Index block_rows_, first_;  // The team's rows, and the first of them that is this member's.
  Scratch scratch_;
  std::vector<Slot> own_, slots_;
  std::vector<Range> columns_;  // In the first run of each product.
  std::vector<Factor> factors_;
};

inline Index state_size(const Program& program) {
  Index size = 1;
  for (Index i = 0; i < program.buffer_count; ++i)
    if (program.buffers[i].role == Role::state) size += program.buffers[i].size;
  return size;
}

// No row waits for another, so a thread takes a few at a time, whose states stay in L1.
inline void scan_without_products(Index threads, const GeneratedScan& scan) {
  constexpr Index kBlockFloats = 4096;
  const Index rows = scan.rows(), parts = scan.parts();
  const Index wanted = useful_threads(threads, 1.0 * scan.steps * rows * parts * scan.program.work);
  Index blocks = std::min(rows, ceil_div(rows * state_size(scan.program), kBlockFloats));
  while (blocks < rows && blocks * parts % wanted && blocks * parts < 8 * wanted) ++blocks;
  for_tasks(threads, wanted, blocks * parts, [&](Index task) {
    const Range block = split(rows, blocks, task / parts);
    ScanShare(scan, {}, block.size, block.size).run(block, task % parts);
  });
}

inline void scan_with_products(Index threads, const GeneratedScan& scan) {
  // Enough rows to multiply at full speed, and few enough that their values stay in cache.
  constexpr Index kBlockRows = 8 * kTileRows;
  const Program& program = scan.program;
  Recurrence recurrence{1, scan.steps, scan.rows()};
  for (Index i = 0; i < program.product_count; ++i) {
    const Program::Product& product = program.products[i];
    const Index elements = product.depth * product.columns;
    recurrence.columns = std::max(recurrence.columns, product.columns);
    recurrence.elements += elements * product.height;
    recurrence.bytes += elements * element_size(scan.weights[product.weight].dtype);
    recurrence.meetings = product.stage + 1;
  }
  recurrence.work = 1.0 * scan.steps * scan.rows() * (recurrence.elements + program.work);
  Scratch scratch;
  const std::vector<Slot> shared = product_slots(program, scan.rows() * (threads > 1), 2, scratch);
  for_seats(threads, recurrence, [&](Index, Seat seat, const Barrier& barrier) {
    const Range rows = split(scan.rows(), seat.teams, seat.team);
    const Index blocks = ceil_div(rows.size, std::max(kBlockRows, 2 * seat.members));
    ScanShare share(scan, {seat, barrier, shared.data()}, rows.size, ceil_div(rows.size, blocks));
    for (Index i = 0; i < blocks; ++i) {
      const Range block = split(rows.size, blocks, i);
      share.run({rows.start + block.start, block.size}, 0);
    }
  });
}

}  // namespace fxcast
