"""Measurements of sp_attn beside other libraries. Not installed with the package."""
