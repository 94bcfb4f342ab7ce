// What a generated scan and the library that runs it know of each other.
//
// The generated code has the arithmetic on one row, and the order of a step. The library has the
// threads, the memory and the products, so that a scan builds quickly.
#pragma once

#include "vector.h"

namespace fxcast {

// Where one of a program's buffers lies. The strides are in bytes.
struct Slot {
  char* data;
  Index step_stride, row_stride;

  template <class T>
  T* at(Index step, Index row) const {
    return reinterpret_cast<T*>(data + step * step_stride + row * row_stride);
  }
};

// One thread's rows, and its units of them. Steps count in the order in which they run.
class Frame {
 public:
  Index steps, rows;
  Range units;
  const Slot* slots;

  // Runs the products that end a stage, for all rows.
  virtual void multiply(Index stage, Index step) = 0;
};

// `Role` in kernels/scan/program.py. A temporary is one stage's, or is kept for a later one.
enum class Role { state, total, input, output, left, sums, temporary, kept };

struct Program {
  struct Buffer {
    Role role;
    Index size;
  };

  // Steps alternate between two copies of `left` and of `sums`, so that one thread may write while
  // another still reads.
  struct Product {
    Index stage, weight, left, sums, height, depth, columns;
  };

  const Buffer* buffers;
  Index buffer_count;
  const Product* products;
  Index product_count;
  Index work;   // How many ops a row's step applies to single values.
  Index units;  // As kernels/scan/units.py finds them, or 0.
  void (*run)(Frame&);
};

}  // namespace fxcast
