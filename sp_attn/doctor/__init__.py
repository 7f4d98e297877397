"""`python -m sp_attn.doctor`: which backends this machine has, and whether they give the right results."""
