"""Talking to other ranks: groups, the one collective, and agreement on the host."""
