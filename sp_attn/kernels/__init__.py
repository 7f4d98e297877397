"""Our own device code: pack, merge and attention."""
