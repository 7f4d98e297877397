"""Video Sparse Attention in Triton.

`pooling` copies tokens into tiles and takes their means, and `selection` turns the means into lists of tiles.
`launch` runs `kernels.attention` twice: densely on the means, and over the lists on the tiles.
"""

import torch

DTYPES = (torch.bfloat16, torch.float16)
HEAD_DIMS = (64, 128)
