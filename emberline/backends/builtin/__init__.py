"""The backend that answers chat, completion and embedding requests with the built-in engine."""
