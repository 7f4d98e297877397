"""Flash attention for Hopper GPUs, in CUDA C++ that NVRTC compiles at first use.

A block has one warpgroup (128 threads) that only starts copies, and consumer warpgroups that each own 64 tokens. The
consumers take turns at the tensor cores, so that one's softmax hides behind another's matrix products. They walk the
same `BandTiles` as the portable kernels of `kernels.attention`. `launch` is the entry point.
"""
