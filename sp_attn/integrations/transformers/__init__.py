"""Sequence parallelism for language models of Hugging Face Transformers. See docs/transformers.md."""

from sp_attn.integrations.transformers.cache import ShardedLayer as ShardedLayer  # for loading a stored cache
from sp_attn.integrations.transformers.install import last_layout, parallelize
from sp_attn.integrations.transformers.log_probs import token_log_probs
from sp_attn.integrations.transformers.trainer import parallelize_trainer
from sp_attn.integrations.transformers.verification import verify

__all__ = ["last_layout", "parallelize", "parallelize_trainer", "token_log_probs", "verify"]
