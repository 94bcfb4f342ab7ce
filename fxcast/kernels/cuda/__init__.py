"""The ops on CUDA. `rnn` and `sru` import Triton only when they launch a kernel.

Nothing here asks for a CUDA tensor, so the same code runs on CPU tensors under Triton's
interpreter. Nothing waits for the device or tunes itself, so a CUDA graph can capture it.
"""
