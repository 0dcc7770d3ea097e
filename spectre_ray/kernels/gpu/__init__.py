"""Triton's version of each operation in `reference`, and CUDA graphs.

No operation waits for the device, and no launch depends on a tensor's values, so that a pass can
be captured. Triton compiles a kernel anew for an integer that is 1 or a multiple of 16, so those
that vary with the batch are marked `do_not_specialize`.
"""
