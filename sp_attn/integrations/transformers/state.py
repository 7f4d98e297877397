"""What `parallelize` keeps on a model."""

from typing import Any, NoReturn

from sp_attn import Layout, SPAttention
from sp_attn.comm.group import GroupLike, GroupRef
from sp_attn.errors import UnsupportedError
from sp_attn.integrations.step_check import StepCheck

IMPLEMENTATION = "sp_attn"  # our name in a config, and in the registries of Transformers
_SET_BY_THE_MODEL = ("causal", "window_size", "softmax_scale", "softcap", "sparse")


class State:
    def __init__(self, group: GroupLike, options: dict[str, Any]) -> None:
        if conflicts := [name for name in _SET_BY_THE_MODEL if name in options]:
            raise UnsupportedError(
                f"{', '.join(conflicts)} cannot be passed to parallelize: the model defines what its layers attend to "
                "and how they score it. Drop the option, or change the model's config."
            )
        SPAttention(group, causal=True, **options)  # names a bad option now, and not at the first forward
        if (skip := options.get("skip_softmax")) and skip.is_gated:
            raise UnsupportedError("a language model has no timestep; drop skip_softmax's disabled_until_timestep")
        self.group = GroupRef(group)
        self.check = StepCheck(group, options)
        self.last_layout: Layout | None = None
        self._options = options
        self._modules: dict[tuple, SPAttention] = {}  # one per kind of layer in the model

    def __deepcopy__(self, _: dict) -> "State":
        return State(self.group.group, self._options)

    def __reduce__(self) -> NoReturn:  # pickle would bring back the stock forward
        raise UnsupportedError("a parallelized model cannot be pickled; save it with save_pretrained() or state_dict()")

    def attention(self, window: int | None, scale: float | None, softcap: float | None) -> SPAttention:
        """`window` counts the query's own token, as Transformers does."""
        kind = window, scale, softcap
        if kind not in self._modules:
            self._modules[kind] = SPAttention(
                self.group.group,
                causal=True,
                window_size=(-1 if window is None else window - 1, -1),
                softmax_scale=scale,
                softcap=softcap or 0.0,
                **{**self._options, "check": False},
            )
        return self._modules[kind]


def state_of(model: Any) -> State | None:
    return getattr(model, "_sp_attn_state", None)
