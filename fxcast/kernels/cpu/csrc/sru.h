// The SRU recurrence. Units never meet, so a task takes a block of them through all the steps.
#pragma once

#include <array>

#include "activations.h"
#include "shuffles.h"
#include "threads.h"

namespace fxcast {

struct Scan {
  View<5> gates;               // [steps, batch, directions, hidden_size, 3 or 4]
  View<4> skip;                // [steps, batch, directions, hidden_size]
  View<3> weight_c, bias;      // [2, directions, hidden_size]
  View<5> step_weight_c;       // [steps, batch, directions, hidden_size, 2], in place of `weight_c`
  View<3> cell, dropout_mask;  // [batch, directions, hidden_size]
  Line scale;
  Matrix pad_mask;  // [steps, batch]
  bool has_tanh;
};

struct ScanForward {
  View<4> hidden;
  View<3> last_cell;
  View<4> saved;  // The cell that each step started from.
};

struct ScanBackward {
  View<4> saved, grad_hidden;
  View<3> grad_last_cell;
  View<5> grad_gates;
  View<4> grad_skip;
  View<5> grad_step_weight_c;
  View<3> grad_cell;
  View<4> grad_parameters;  // [4, batch, directions, hidden_size]: weight_c, then bias
};

// All the float32 lines of a block fit L1.
constexpr Index kScanUnits = 256;
// Padded, because a load waits for an earlier store that is a multiple of 4 KiB away.
using ScanLine = float[kScanUnits + kCacheLine / sizeof(float)];

template <Index Count>
void spread(const float* __restrict from, ScanLine* __restrict to, Index size) {
  for (Index unit = 0; unit < size; ++unit)
    for (Index i = 0; i < Count; ++i) to[i][unit] = from[unit * Count + i];
}

template <Index Count>
void interleave(const ScanLine* __restrict from, float* __restrict to, Index size) {
  for (Index unit = 0; unit < size; ++unit)
    for (Index i = 0; i < Count; ++i) to[unit * Count + i] = from[i][unit];
}

// Widens each column of `[units, count]` to a line of its own.
inline void widen_columns(const Matrix& values, ScanLine* to) {
  const Index units = values.size[0], count = values.size[1], stride = values.stride[0];
  if (values.stride[1] != 1 || stride < count || stride > 4) {
    for (Index i = 0; i < count; ++i) widen(values.select(1, i), to[i]);
    return;
  }
  if (count == 3 && stride == 3 && units % kLanes == 0) {
    return with_type(values.dtype, [&](auto type) {
      auto* from = values.as<const decltype(type)>();
      for (Index unit = 0; unit < units; unit += kLanes, from += 3 * kLanes) {
        Vector columns[] = {load(from), load(from + kLanes), load(from + 2 * kLanes)};
        deinterleave(columns);
        for (Index i = 0; i < 3; ++i) store(to[i] + unit, columns[i]);
      }
    });
  }
  float flat[4 * kScanUnits + 4];
  const Index size = (units - 1) * stride + count;
  std::fill_n(flat + size, 4, 0.f);
  widen({values.data, values.dtype, {size}, {1}}, flat);
  (stride == 2 ? spread<2> : stride == 3 ? spread<3> : spread<4>)(flat, to, units);
}

inline void narrow_columns(const ScanLine* from, const Matrix& values) {
  const auto [units, count] = values.size;
  float flat[4 * kScanUnits];
  (count == 2 ? interleave<2> : count == 3 ? interleave<3> : interleave<4>)(from, flat, units);
  narrow(flat, {values.data, values.dtype, {units * count}, {1}});
}

class ScanBlock {
 public:
  ScanBlock(const Scan& scan, Index row, Index direction, Range units)
      : scan_(scan), row_(row), direction_(direction), units_(units) {
    for (Index i : {0, 1}) {
      widen(slice(scan.bias[i][direction], units), bias_[i]);
      if (scan.weight_c) widen(slice(scan.weight_c[i][direction], units), weight_c_[i]);
    }
    std::fill_n(kept_, units.size, 1.f);
    if (scan.dropout_mask) widen(own(scan.dropout_mask), kept_);
    if (scan.scale) widen(scan.scale, &scale_);
  }

  void forward(const ScanForward& io) {
    alignas(kCacheLine) ScanLine cell = {}, hidden;
    widen(own(scan_.cell), cell);
    for (Index turn = 0; turn < steps(); ++turn) {
      const Index step = step_of(turn);
      if (io.saved) narrow(cell, own(io.saved[step]));
      if (is_padding(step)) {
        std::fill_n(hidden, units_.size, 0.f);
      } else {
        load_step(step);
        open_gates(cell, upcoming(turn + 1, io.hidden, io.saved));
        for (Index unit = 0; unit < units_.size; unit += kLanes) {
          Step now = compute(unit, load(cell + unit));
          store(cell + unit, now.cell);
          store(hidden + unit, now.skip + (now.squashed - now.skip) * now.kept * now.reset);
        }
      }
      narrow(hidden, own(io.hidden[step]));
    }
    narrow(cell, own(io.last_cell));
  }

  void backward(const ScanBackward& io) {
    alignas(kCacheLine) ScanLine cells = {}, grad_hidden = {}, grad_cell = {};
    alignas(kCacheLine) ScanLine grad_gates[4], grad_weight_c[2], totals[4] = {};
    widen(own(io.grad_last_cell), grad_cell);
    for (Index turn = steps(); turn--;) {
      const Index step = step_of(turn);
      if (is_padding(step)) {
        std::memset(grad_gates, 0, sizeof grad_gates);
        std::memset(grad_weight_c, 0, sizeof grad_weight_c);
      } else {
        load_step(step);
        widen(own(io.saved[step]), cells);
        widen(own(io.grad_hidden[step]), grad_hidden);
        open_gates(cells, upcoming(turn - 1, io.grad_hidden, io.saved));
        for (Index unit = 0; unit < units_.size; unit += kLanes) {
          auto add = [&](float* to, Vector value) { store(to + unit, load(to + unit) + value); };
          Vector previous = load(cells + unit), grad = load(grad_hidden + unit);
          Step now = compute(unit, previous);
          Vector through = grad * now.kept * now.reset;
          Vector cell = load(grad_cell + unit) +
                        (scan_.has_tanh ? through * tanh_slope(now.squashed) : through);
          Vector forget = cell * (previous - now.candidate) * sigmoid_slope(now.forget);
          Vector reset = grad * now.kept * (now.squashed - now.skip) * sigmoid_slope(now.reset);
          store(grad_gates[0] + unit, cell * (1.f - now.forget));
          store(grad_gates[1] + unit, forget);
          store(grad_gates[2] + unit, reset);
          store(grad_gates[3] + unit, (grad - through) * scale_);
          store(grad_weight_c[0] + unit, forget * previous);
          store(grad_weight_c[1] + unit, reset * previous);
          add(totals[0], forget * previous);
          add(totals[1], reset * previous);
          add(totals[2], forget);
          add(totals[3], reset);
          store(grad_cell + unit, cell * now.forget + forget * load(weight_c_[0] + unit) +
                                      reset * load(weight_c_[1] + unit));
        }
      }
      narrow_columns(grad_gates, own(io.grad_gates[step]));
      if (io.grad_skip) narrow(grad_gates[3], own(io.grad_skip[step]));
      if (io.grad_step_weight_c) narrow_columns(grad_weight_c, own(io.grad_step_weight_c[step]));
    }
    narrow(grad_cell, own(io.grad_cell));
    for (Index i = 0; i < 4; ++i) narrow(totals[i], own(io.grad_parameters[i]));
  }

 private:
  struct Step {
    Vector candidate, forget, reset, skip, kept, cell, squashed;
  };

  FXCAST_INLINE Step compute(Index unit, Vector previous) const {
    Vector candidate = load(gates_[0] + unit);
    Vector forget = load(gates_[1] + unit), reset = load(gates_[2] + unit);
    Vector skip = load(gates_[3] + unit) * scale_,
           cell = candidate + (previous - candidate) * forget;
    return {candidate,
            forget,
            reset,
            skip,
            load(kept_ + unit),
            cell,
            scan_.has_tanh ? tanh(cell) : cell};
  }

  void load_step(Index step) {
    const Matrix gates = own(scan_.gates[step]);
    widen_columns(gates, gates_);
    if (scan_.skip)
      widen(own(scan_.skip[step]), gates_[3]);
    else if (gates.size[1] == 3)
      std::fill_n(gates_[3], units_.size, 0.f);
    if (scan_.step_weight_c) widen_columns(own(scan_.step_weight_c[step]), weight_c_);
  }

  // One step of an operand, to prefetch: steps lie too far apart for the hardware to foresee.
  struct Upcoming {
    const char* data;
    Index unit_bytes;
  };

  static constexpr Index kFetchedUnits = std::min<Index>(kLanes, 8);

  FXCAST_INLINE static void fetch(Upcoming next, Index first) {
    FXCAST_UNROLL
    for (Index i = 0; i < kLanes; i += kFetchedUnits)
      __builtin_prefetch(next.data + (first + i) * next.unit_bytes);
  }

  template <int Dims>
  FXCAST_INLINE Upcoming upcoming(const View<Dims>& values, Index turn, Index unit = 0) const {
    if (!values) return {reinterpret_cast<const char*>(this), 0};
    const Index *stride = values.stride, bytes = element_size(values.dtype);
    const Index offset = step_of(turn) * stride[0] + row_ * stride[1] + direction_ * stride[2] +
                         (units_.start + unit) * stride[3];
    return {values.data + offset * bytes, stride[3] * bytes};
  }

  // The gates come twice, because those of `kFetchedUnits` can fill two cache lines.
  std::array<Upcoming, 5> upcoming(Index turn, const View<4>& hidden, const View<4>& saved) const {
    return {upcoming(scan_.gates, turn), upcoming(scan_.gates, turn, kFetchedUnits / 2),
            upcoming(scan_.skip, turn), upcoming(hidden, turn), upcoming(saved, turn)};
  }

  // Leaves both sigmoids in `gates_`. Short loops let the CPU overlap many units, where one loop
  // over the whole step would wait on each unit's chain of arithmetic.
  FXCAST_INLINE void open_gates(const float* previous, const std::array<Upcoming, 5> next) {
    alignas(kCacheLine) ScanLine powers[2];
    const Index size = units_.size;
    for (Index unit = 0; unit < size; unit += kLanes) {
      for (Index i : {0, 1}) fetch(next[i], unit);
      FXCAST_UNROLL
      for (Index i = 0; i < 2; ++i) {
        Reduced begun = begin_sigmoid(load(weight_c_[i] + unit) * load(previous + unit) +
                                      (load(gates_[1 + i] + unit) + load(bias_[i] + unit)));
        store(powers[i] + unit, begun.power);
        store(gates_[1 + i] + unit, begun.remainder);
      }
    }
    for (Index unit = 0; unit < size; unit += kLanes) {
      for (Index i : {2, 3, 4}) fetch(next[i], unit);
      FXCAST_UNROLL
      for (Index i = 0; i < 2; ++i)
        store(gates_[1 + i] + unit,
              finish_sigmoid({load(powers[i] + unit), load(gates_[1 + i] + unit)}));
    }
  }

  template <int Dims>
  View<Dims - 2> own(const View<Dims>& values) const {
    return values[row_][direction_].slice(0, units_);
  }

  Index steps() const { return scan_.gates.size[0]; }
  Index step_of(Index turn) const { return direction_ ? steps() - 1 - turn : turn; }
  bool is_padding(Index step) const {
    return scan_.pad_mask && scan_.pad_mask[step].data[row_ * scan_.pad_mask.stride[1]];
  }

  const Scan& scan_;
  const Index row_, direction_;
  const Range units_;
  float scale_ = 1;
  // The last gate is the skip term. Lanes after the last unit stay zero.
  alignas(kCacheLine) ScanLine gates_[4] = {}, weight_c_[4] = {}, bias_[2] = {}, kept_ = {};
};

template <class Body>
void for_scan_blocks(Index threads, const Scan& scan, Body body) {
  constexpr Index kUnitWork = 64;  // A unit's step takes as long as this many multiply-adds.
  const Index directions = scan.gates.size[2], units = scan.gates.size[3];
  const Index lines = scan.gates.size[1] * directions;
  if (lines == 0 || units == 0) return;
  const Index wanted =
      useful_threads(threads, 1.0 * kUnitWork * scan.gates.size[0] * lines * units);
  const Index blocks = std::max(ceil_div(units, kScanUnits), ceil_div(wanted, lines));
  for_distant_tasks(threads, wanted, lines * blocks, [&](Index task) {
    const Index line = task / blocks;
    const Range part = split(units, blocks, task % blocks, kCacheLine / 2);
    if (part.size) body(ScanBlock(scan, line / directions, line % directions, part));
  });
}

inline void sru_forward(Index threads, const Scan& scan, const ScanForward& io) {
  for_scan_blocks(threads, scan, [&](ScanBlock&& block) { block.forward(io); });
}

inline void sru_backward(Index threads, const Scan& scan, const ScanBackward& io) {
  for_scan_blocks(threads, scan, [&](ScanBlock&& block) { block.backward(io); });
}

}  // namespace fxcast
