"""Flash attention for Hopper GPUs, in CUDA C++ that NVRTC compiles at first use.

A block has a producer warpgroup (128 threads) that only starts copies, and consumer warpgroups that each own 64 tokens.
One consumer's softmax hides behind another's matrix products. They walk the same `BandTiles` as the portable kernels
of `kernels.attention`. `launch` is the entry point, and `variants` defines the constants in capitals that C++ uses.

The forward's speed moves by 5% or more with the order that the assembler picks for its loop, so time any change.
"""
