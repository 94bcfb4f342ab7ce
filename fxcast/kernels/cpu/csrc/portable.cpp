#include "module.h"

PyMODINIT_FUNC PyInit__portable() { return fxcast::create_module("_portable"); }
