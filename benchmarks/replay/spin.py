"""The kernel behind `KernelHold`. A module of its own, so that Triton is imported only when it is used."""

import triton
from triton.language.extra.cuda import globaltimer


@triton.jit(do_not_specialize=["nanoseconds"])
def spin(nanoseconds: int) -> None:
    # Wall time, not cycles: the SM clock moves with the load.
    now = globaltimer()
    end = now + nanoseconds
    while now < end:
        now = globaltimer()
