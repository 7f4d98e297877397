"""`cuda_graphs=True` for a language model: its layers' work on one new token is replayed."""

from collections.abc import Callable
from typing import Any
from weakref import ref

from sp_attn.cache_storage.reserved import Reserved
from sp_attn.integrations.graphs import Graphs
from sp_attn.integrations.transformers.inputs import Inputs
from sp_attn.integrations.transformers.step import Step


class DecodeGraphs:
    """Those of one model on one cache, for as long as the cache's buffers stay where they are."""

    def __init__(self, decoder: Any, step: Step) -> None:
        self._graphs = Graphs(decoder, step.state.check)
        self._buffers: list[ref] = []  # weak, so that a cache that moves or is reset frees them
        self._length = 0  # of the cache, after the latest step

    def run(self, layers: Callable[[Inputs], Any], inputs: Inputs, step: Step) -> Any:
        held = step.reserved_buffers()
        # After a crop a step may reach freed tokens, for which only an eager one can raise.
        may_see_freed = step.past < self._length and any(buffers.freed for buffers in held)
        if may_see_freed or not self._writes_to(held):
            self._graphs.forget()
        with step.state.check.step():
            self._graphs.admit(inputs)

        def run_again(given: Inputs) -> Any:
            step.restart(given["attention_mask"])
            return layers(given)

        outputs, was_replayed = self._graphs.run(run_again, inputs, step.key_mask is None)
        if not was_replayed:
            held = step.reserved_buffers()
            self._buffers = [ref(buffers.k) for buffers in held]
        for buffers in held:
            buffers.note_replay(1 if was_replayed else 0)
        self._length = step.past + 1
        return outputs

    def _writes_to(self, held: list[Reserved]) -> bool:
        return len(held) == len(self._buffers) and all(
            buffers.k is captured() for buffers, captured in zip(held, self._buffers, strict=True)
        )


def run_layers(decoder: Any, layers: Callable[[Inputs], Any], inputs: Inputs, step: Step) -> Any:
    """`layers(inputs)`, from a graph where the model was parallelized for that and the step has one token."""
    graphs = step.state.graphs
    if graphs is None or not (step.is_decoding and step.layout.seq_len == 1):
        return layers(inputs)
    if step.cache not in graphs:
        graphs[step.cache] = DecodeGraphs(decoder, step)
    return graphs[step.cache].run(layers, inputs, step)
