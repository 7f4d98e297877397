"""Starting programs from tests, always with a time limit."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def python(*arguments, timeout, env=None):
    """Run Python in the repository's root. The result's stdout includes stderr."""
    command = [sys.executable, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=env, **pipes) as process:
        try:
            output, _ = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            process.terminate()  # not kill: torchrun must get to stop its ranks
            output, _ = process.communicate(timeout=60)
            raise AssertionError(f"no result within {timeout} s:\n{output[-8000:]}") from None
    return subprocess.CompletedProcess(command, process.returncode, output)


def torchrun(ranks, *arguments, timeout, env=None):
    launcher = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}")
    return python(*launcher, *arguments, timeout=timeout, env=env)
