"""The code that fills an op's results: in plain torch, in C++ and in Triton."""
