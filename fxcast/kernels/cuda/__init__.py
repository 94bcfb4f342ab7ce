"""The ops on CUDA. `rnn`, `sru` and `scan` import Triton only when they need a kernel.

Nothing here asks for a CUDA tensor, so the same code runs on CPU tensors under Triton's
interpreter. Only `tuning` waits for the device, and never while a CUDA graph is being captured.
"""
