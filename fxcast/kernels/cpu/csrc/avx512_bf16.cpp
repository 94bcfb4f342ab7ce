#include "module.h"

PyMODINIT_FUNC PyInit__avx512_bf16() { return fxcast::create_module("_avx512_bf16"); }
