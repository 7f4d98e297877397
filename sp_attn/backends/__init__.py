"""One module per kernel library, behind the protocol of `base`."""
