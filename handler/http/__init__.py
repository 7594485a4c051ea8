"""The HTTP server: the FastAPI app, its routes and its middleware."""
