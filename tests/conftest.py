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
    parser.addoption("--share", nargs=2, type=int, metavar=("K", "N"), help="run every N-th test, from the K-th")


def pytest_collection_modifyitems(config, items):
    if share := config.getoption("--share"):
        others = items[:]
        del others[share[0] - 1 :: share[1]]
        config.hook.pytest_deselected(items=others)
        items[:] = items[share[0] - 1 :: share[1]]


def pytest_configure(config):
    if (backends := config.getoption("--require-gpu")) is not None:
        from tests.gpu_guard import GpuGuard

        config.pluginmanager.register(GpuGuard(backends.split(",")))
