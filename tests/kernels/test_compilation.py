import re

import pytest

from tests.launching import ON_CPU, python

pytest.importorskip("triton")

HOPPER_SHARED_MEMORY = 227 * 1024  # of one block


def test_kernels_compile_for_hopper_and_fit_its_shared_memory():
    result = python("-m", "tests.kernels.compile_for_hopper", timeout=600, env=ON_CPU | {"TRITON_INTERPRET": "0"})
    assert result.returncode == 0, result.stdout[-8000:]
    compiled = re.findall(r"^(\w+) (\d+)$", result.stdout, re.MULTILINE)
    assert {"forward_kernel", "dq_kernel", "dkdv_kernel", "attend", "finish"} <= {name for name, _ in compiled}
    assert {"rounded_forward_kernel", "measure_runs", "add_up_runs", "round_boxes"} <= {name for name, _ in compiled}
    assert max(int(size) for _, size in compiled) <= HOPPER_SHARED_MEMORY
