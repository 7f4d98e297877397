"""Flash attention in Triton. Every program owns one tile and walks a list of tiles from the other side.

The forward and dq kernels own query tiles and walk K/V tiles; the dk/dv kernel does the opposite.
`launch` is the entry point. `bands` makes its tile lists from a call's blocks, and `kernels.sparse` from scores.
"""
