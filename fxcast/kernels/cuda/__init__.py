"""The ops on CUDA. `rnn` and `sru` import Triton only when they launch a kernel.

Nothing here asks for a CUDA tensor, so the same code runs on CPU tensors under Triton's
interpreter. Only `tuning` waits for the device, and never while a CUDA graph is being captured.
"""
