#include "module.h"

PyMODINIT_FUNC PyInit__avx2() { return fxcast::create_module("_avx2"); }
