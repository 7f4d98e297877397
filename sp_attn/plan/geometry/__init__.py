"""Small immutable values: which positions a rank holds, and which keys a query sees."""
