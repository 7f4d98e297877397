from tests.launching import ON_CPU, python

PROGRAM = """
import weakref
import torch.distributed as dist
from sp_attn.bench.world import init_world

init_world(60)
group = weakref.ref(dist.group.WORLD)
import torch._dynamo  # as the profiler and the compiler do when they first run
dist.destroy_process_group()
assert group() is None, "the group's threads would still run while Python shuts down"
"""


def test_the_group_ends_when_it_is_destroyed():
    result = python("-c", PROGRAM, timeout=300, env=ON_CPU)
    assert result.returncode == 0, result.stdout[-8000:]
