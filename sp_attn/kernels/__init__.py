"""Device code: pack, merge and attention. Triton is imported only when a kernel is first needed."""
