#include "module.h"

PyMODINIT_FUNC PyInit__avx512() { return fxcast::create_module("_avx512"); }
