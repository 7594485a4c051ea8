"""How the built-in engine answers each kind of request."""
