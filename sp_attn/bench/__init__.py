"""The benchmark, `python -m sp_attn.bench`: a user of the public interface only."""
