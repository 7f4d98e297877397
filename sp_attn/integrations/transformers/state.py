"""What `parallelize` keeps on a model."""

from collections.abc import Hashable
from typing import Any, NamedTuple, NoReturn
from weakref import WeakKeyDictionary

from sp_attn import Layout, SPAttention
from sp_attn.call.steps import STEP_BACKENDS
from sp_attn.comm.group import Alone, GroupLike, GroupRef
from sp_attn.errors import UnsupportedError
from sp_attn.integrations.graphs.refusals import refuse
from sp_attn.integrations.step_check import StepCheck

IMPLEMENTATION = "sp_attn"  # our name in a config, and in the registries of Transformers
_SET_BY_THE_MODEL = ("causal", "window_size", "softmax_scale", "softcap", "dropout_p", "sparse")


class Scoring(NamedTuple):
    """What a layer passes to attention besides its tensors and its mask."""

    scale: float | None
    softcap: float | None
    dropout: float


class State:
    def __init__(self, group: GroupLike, options: dict[str, Any], decoder_name: str, cuda_graphs: bool) -> None:
        if conflicts := [name for name in _SET_BY_THE_MODEL if name in options]:
            raise UnsupportedError(
                f"{', '.join(conflicts)} cannot be passed to parallelize: the model defines what its layers attend to "
                "and how they score it. Drop the option, or change the model's config."
            )
        SPAttention(group, causal=True, **options)  # names a bad option now, and not at the first forward
        if (skip := options.get("skip_softmax")) and skip.is_gated:
            raise UnsupportedError("a language model has no timestep; drop skip_softmax's disabled_until_timestep")
        self.is_automatic = options.get("strategy", "auto") == "auto" and options.get("ulysses_degree") is None
        self.rounds_exchange = bool((quantization := options.get("quantization")) and quantization.exchange)
        self.has_decode_kernels = options.get("backend", "auto") in STEP_BACKENDS
        if cuda_graphs and not self.has_decode_kernels:
            refuse(f"decode steps on backend={options['backend']!r}, whose lengths come from the host", "Drop backend")
        # By the cache that they write to. None without `cuda_graphs`.
        self.graphs: WeakKeyDictionary[Any, Any] | None = WeakKeyDictionary() if cuda_graphs else None
        self.group = GroupRef(group)
        self.check = StepCheck(group, options)
        self.last_layout: Layout | None = None  # of the latest forward's logits
        self.last_shard: Layout | None = None  # and of its layers
        self.decoder_prefix = decoder_name and f"{decoder_name}."
        self.probed: dict[int, Any] = {}  # what probes found, by the modules and hooks they saw
        self.acting_hooks: set[Hashable] = set()  # of the user's, those that have changed a value
        self.findings: Any = None  # the latest for the decoder
        self.generation: Any = None  # the generate() in progress
        self._options = options
        self._modules: dict[tuple, SPAttention] = {}  # one per kind of layer in the model

    def __deepcopy__(self, _: dict) -> "State":
        return State(self.group.group, self._options, self.decoder_prefix[:-1], self.graphs is not None)

    def __reduce__(self) -> NoReturn:  # pickle would bring back the stock forward
        raise UnsupportedError("a parallelized model cannot be pickled; save it with save_pretrained() or state_dict()")

    def decoder_in(self, model: Any) -> Any:
        """Looked up by name, since wrappers and copies replace modules."""
        return model.get_submodule(self.decoder_prefix[:-1])

    def attention(
        self, causal: bool, before: int | None, after: int | None, scoring: Scoring, is_alone: bool = False
    ) -> SPAttention:
        """One that `is_alone` takes a whole sequence, and sends nothing."""
        kind = causal, before, after, scoring, is_alone
        if kind not in self._modules:
            self._modules[kind] = SPAttention(
                Alone.RANK if is_alone else self.group.group,
                causal=causal,
                window_size=(-1 if before is None else before, -1 if after is None else after),
                softmax_scale=scoring.scale,
                softcap=scoring.softcap or 0.0,
                dropout_p=scoring.dropout,
                **{**self._options, "check": False},
            )
        return self._modules[kind]


def state_of(model: Any) -> State | None:
    return getattr(model, "_sp_attn_state", None)
