"""Starting programs from tests, always with a time limit."""

import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
ON_CPU = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}


def run(*command, timeout, env=None):
    """Run a program in the repository's root. The result's stdout includes stderr."""
    command = list(map(str, command))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=env, **pipes) as process:
        try:
            output, _ = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            process.terminate()  # not kill: torchrun must get to stop its ranks
            output, _ = process.communicate(timeout=60)
            raise AssertionError(f"no result within {timeout} s:\n{output[-8000:]}") from None
    return subprocess.CompletedProcess(command, process.returncode, output)


def python(*arguments, timeout, env=None):
    return run(sys.executable, *arguments, timeout=timeout, env=env)


def torchrun(ranks, *arguments, timeout, env=None):
    launcher = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}")
    return python(*launcher, *arguments, timeout=timeout, env=env)


def pytest_on(ranks, *arguments, timeout=900, env=None):
    """Run pytest under torchrun, and require that every rank passes."""
    options = "-q", "-x", "-p", "no:cacheprovider"
    result = torchrun(ranks, "-m", "pytest", *options, *arguments, timeout=timeout, env=env)
    assert result.returncode == 0, result.stdout[-8000:]
    assert result.stdout.count(" passed") == ranks, result.stdout[-8000:]


def free_ports(count):
    """Different ports that are free on loopback."""
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [held.getsockname()[1] for held in sockets]
    for held in sockets:
        held.close()
    return ports
