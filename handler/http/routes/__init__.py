"""The HTTP routes. Each module builds a router around the object that does the work."""
