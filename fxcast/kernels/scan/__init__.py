"""From the step of a scan to a `Program`, which the CPU and CUDA generators turn into a kernel.

    graph of ATen ops -> translate -> values -> axes -> lowering -> schedule -> Program

A program describes one row of the batch, with fixed sizes, so the same one serves every batch and
length. `plan` joins the stages, and `operands` lays a call's tensors out for a kernel.
"""
