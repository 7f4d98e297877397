"""Approximations that run only when asked for."""
