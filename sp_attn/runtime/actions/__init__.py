"""The action of each kind of step. Importing this registers them all with `bind`."""

from sp_attn.runtime.actions import attention, memory, merges, rounding, streams, transfers

__all__ = ["attention", "memory", "merges", "rounding", "streams", "transfers"]
