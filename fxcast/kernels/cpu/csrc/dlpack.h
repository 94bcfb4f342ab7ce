// The part of DLPack 1's binary interface by which torch describes a tensor to C code.
#pragma once

#include <cstdint>

namespace fxcast::dlpack {

enum Code : uint8_t { kInt = 0, kFloat = 2, kBfloat = 4, kBool = 6 };

// It owns nothing, and holds until Python code next runs.
struct Tensor {
  char* data;
  int32_t device_type, device_index, rank;
  Code code;
  uint8_t bits;
  uint16_t lanes;
  const int64_t *sizes, *strides;
  uint64_t byte_offset;
};

struct Exchange {
  uint32_t major_version, minor_version;
  void *older, *allocate, *export_owned, *import_owned;
  int (*describe)(void* python_tensor, Tensor* description);
};

}  // namespace fxcast::dlpack
