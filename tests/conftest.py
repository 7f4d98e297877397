import os

import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when a kernel is defined, so before any import of one


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu",
        metavar="BACKEND,...",
        help="fail unless these backends run on a GPU here, a test passes, and none is skipped for lack of something",
    )


def pytest_configure(config):
    backends = config.getoption("--require-gpu")
    is_xdist_worker = hasattr(config, "workerinput")  # its reports reach the main process, which judges them all
    if backends is not None and not is_xdist_worker:
        from tests.gpu_guard import GpuGuard

        config.pluginmanager.register(GpuGuard(backends.split(",")))
