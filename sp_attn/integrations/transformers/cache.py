"""`ShardedKVCache` behind the cache interface of Transformers."""

import math
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, DynamicCache

from sp_attn import ShardedKVCache, kv_cache
from sp_attn.comm.group import Group, GroupLike
from sp_attn.errors import UnsupportedError
from sp_attn.plan.retention import MOST_STEP_TOKENS

_LEAST_SPARE_TOKENS = 256
STATES_CANNOT_GO_BACK = "a cache cannot drop its last tokens once they have gone into a recurrent layer's state"
MASK_HAS_CHANGED = (
    "attention_mask differs on the cached tokens from the mask that they were cached with, which the cache keeps. "
    "Pass the earlier mask, extended by the new tokens."
)


class ShardedLayer(CacheLayerMixin):
    """One layer of a `DynamicCache`. Its lengths are global, since generate() cuts its inputs by them."""

    __module__ = "sp_attn.integrations.transformers"  # a stored cache names its classes, and this path is public
    is_sliding = False
    supports_early_init = False
    # Of all recurrent layers, in the order of their kernel calls: this rank's heads of each state, and each
    # convolution's last inputs. The first layer holds them, so that it refuses a crop before another has made it.
    states: tuple[Tensor, ...] = ()
    states_owner: tuple[int, int] | None = None  # the rank, and how many there are

    def __init__(self, group: GroupLike, is_usable: bool = True) -> None:
        super().__init__()
        self.is_usable = is_usable
        self.shards = ShardedKVCache(group)
        self.rows = 0
        # The attention mask so far, bool [batch, tokens]. Later masks must start with it.
        self.valid: Tensor | None = None

    @property
    def nbytes(self) -> int:
        """On this rank."""
        return self.shards.nbytes + sum(state.untyped_storage().nbytes() for state in self.states)

    @property
    def is_croppable(self) -> bool:
        return not self.states

    def get_seq_length(self) -> int:
        if not self.is_usable:
            raise UnsupportedError(
                "this cache was not filled, because its forward had gradients, labels or packed documents. For a "
                "cache to continue from, run one document a row under torch.no_grad(), with use_cache=True."
            )
        return self.shards.seq_len or (0 if self.valid is None else self.valid.shape[1])  # it may have no attention

    def keep_one_window(self, group: GroupLike, window: int) -> None:
        """Of an empty layer. A few more tokens stay, so that the last ones can be cropped off."""
        self.shards = ShardedKVCache(group, keep_last=window + MOST_STEP_TOKENS)

    def make_room(self, length: int, is_decoding: bool) -> None:
        """For a sequence of `length` tokens. Decode steps need a capacity, and longer calls do better without one."""
        capacity, keep_last, _ = kv_cache.retention_of(self.shards)
        most = math.inf if keep_last is None else keep_last
        if capacity is not None and capacity >= min(length, most):
            return
        if is_decoding:
            kv_cache.set_capacity(self.shards, int(min(length + max(length // 4, _LEAST_SPARE_TOKENS), most)))
        elif capacity is not None:
            kv_cache.set_capacity(self.shards, None)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def update(self, *_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError("this cache is spread over ranks; only the parallelized model that made it can use it")

    lazy_initialization = update

    def reset(self) -> None:
        self.shards.reset()
        self.valid = None
        self.states = ()

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:  # it has meant both a length to keep and an error, by version
            raise ValueError(f"crop takes minus the number of tokens to remove; got {tokens_to_remove}")
        self.keep(max(self.get_seq_length() + int(tokens_to_remove), 0))

    def keep(self, length: int) -> None:
        if length == 0:
            self.reset()
        elif length < self.get_seq_length():
            if self.states and self.valid is not None and length < self.valid.shape[1]:
                raise UnsupportedError(f"{STATES_CANNOT_GO_BACK}. Keep a copy.deepcopy of the cache from that point.")
            self.shards.crop(min(length, self.shards.seq_len))
            self.valid = None if self.valid is None else self.valid[:, :length]

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.get_seq_length():
            self.shards.reorder(beam_idx)
            self.states = tuple(state[beam_idx.to(state.device)] for state in self.states)
            self.rows = len(beam_idx)
            self.valid = None if self.valid is None else self.valid[beam_idx.to(self.valid.device)]

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.get_seq_length():
            self.reorder_cache(torch.arange(self.rows)[torch.as_tensor(indices).cpu()])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(self.rows).repeat_interleave(repeats))


def unfilled(layers: int) -> DynamicCache:
    """Returned where the stock model returns a cache and we keep none. Given None, a next call would lose its past."""
    cache = DynamicCache()
    cache.layers = [ShardedLayer(None, is_usable=False) for _ in range(layers)]
    return cache


def length_of(cache: Any, layers: int) -> int:
    """Refuses a cache that is neither ours nor an empty default one."""
    if type(cache) is not DynamicCache or cache.offloading:
        kind = "offloaded DynamicCache" if type(cache) is DynamicCache else type(cache).__name__
        raise UnsupportedError(
            f"a parallelized model spreads its cache over the ranks, which it cannot do with this {kind}. Pass no "
            "cache_implementation, and either no cache or an empty DynamicCache()."
        )
    length = _filled(cache)
    if length and (len(cache.layers) != layers or not isinstance(cache.layers[0], ShardedLayer)):
        raise UnsupportedError("this cache was filled by another model; run the prompt through the parallelized one")
    return length


def _filled(cache: DynamicCache) -> int:
    """Its length. A stock cache of recurrent layers alone may have none, and then counts 1 if it holds a state."""
    if cache.layers and not any(isinstance(layer, CacheLayerMixin) for layer in cache.layers):
        return int(cache.has_previous_state())
    return cache.get_seq_length()


def open_for(cache: DynamicCache | None, layers: int, group: GroupLike) -> DynamicCache:
    """An empty cache is converted in place, since its owner expects to see it fill."""
    cache = DynamicCache() if cache is None else cache
    if not _filled(cache):
        cache.layers, cache.layer_class_to_replicate = [ShardedLayer(group) for _ in range(layers)], None
    return cache


def mask_differs(cache: Any, valid: Tensor, is_given: bool) -> Tensor | bool:
    """Whether `valid`, of the cached and the new tokens, contradicts the cache. It is compared where it lies."""
    layer = cache.layers[0]
    if len(layer.valid) != len(valid):
        raise ValueError(f"the cache holds a batch of {len(layer.valid)}, but the input has {len(valid)} rows")
    contents = kv_cache.contents_of(_first_with_keys(cache))
    if not is_given and (contents is None or contents.mask_heads is None):  # only attention looks back at padding
        return False
    return (layer.valid.to(valid.device) != valid[:, : layer.valid.shape[1]]).any()


def summary(cache: Any) -> str:
    shards = _first_with_keys(cache)
    return kv_cache.summary(shards) if shards.seq_len else f"the states after {cache.get_seq_length()} tokens"


def _first_with_keys(cache: Any) -> ShardedKVCache:
    return next((layer.shards for layer in cache.layers if layer.shards.seq_len), cache.layers[0].shards)


def check_states(cache: Any, group: Group) -> None:
    layer = cache.layers[0]
    if layer.states and layer.states_owner != (group.rank, group.size):
        raise ValueError(
            f"this cache holds the recurrent states of rank {layer.states_owner[0]} of {layer.states_owner[1]}, but is "
            f"used by rank {group.rank} of {group.size}. Let each rank save and load its own."
        )


def record(cache: Any, valid: Tensor, states: list[Tensor], group: Group) -> None:
    first = cache.layers[0]
    first.valid = valid  # one copy serves all layers
    first.states, first.states_owner = tuple(states), (group.rank, group.size)
    for layer in cache.layers:
        layer.rows = len(valid)
