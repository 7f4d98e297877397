"""Talking to other ranks: groups, transfers, and agreement on the host."""
