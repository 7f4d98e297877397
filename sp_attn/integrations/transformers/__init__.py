"""Sequence parallelism for causal language models of Hugging Face Transformers. See docs/transformers.md."""

from sp_attn.integrations.transformers.cache import ShardedLayer as ShardedLayer  # for loading a stored cache
from sp_attn.integrations.transformers.install import last_layout, parallelize

__all__ = ["last_layout", "parallelize"]
