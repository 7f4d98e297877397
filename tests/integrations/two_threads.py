"""Two threads in one parallelized model. Its layers are not checked, so its whole forward must be guarded."""

import threading
import time

import pytest
import torch

from tests.comm.ranks import outcome
from tests.distributed.harness import RANK


def assert_the_second_thread_is_refused(stock, split, layer, batches):
    """It starts while the first is paused after `layer`. The ranks then favour different threads."""
    results, paused = {}, threading.Event()

    def pause(*_):
        paused.set()
        time.sleep(1.5 if threading.current_thread().name == str(RANK % 2) else 0.5)

    def forward(index):
        with torch.no_grad():
            results[index] = outcome(lambda: split(**batches[index])[0])

    threads = [threading.Thread(target=forward, args=(index,), name=str(index)) for index in range(2)]
    with layer.register_forward_hook(pause):
        threads[0].start()
        paused.wait(60)
        threads[1].start()
        for thread in threads:
            thread.join()
    afterwards = split(**batches[1])[0]
    torch.testing.assert_close(results[0], stock(**batches[0])[0], atol=1e-4, rtol=1e-4)
    assert "several threads" in str(results[1])
    torch.testing.assert_close(afterwards, stock(**batches[1])[0], atol=1e-4, rtol=1e-4)


def assert_an_interrupted_forward_does_not_keep_the_group(stock, split, layer, batch):
    def interrupt(*_):
        raise KeyboardInterrupt

    results = []
    with torch.no_grad():
        with layer.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
            split(**batch)
        split(**batch)
    thread = threading.Thread(target=lambda: results.append(split(**batch)[0]), daemon=True)
    thread.start()
    thread.join(60)
    torch.testing.assert_close(results, [stock(**batch)[0]], atol=1e-4, rtol=1e-4)
