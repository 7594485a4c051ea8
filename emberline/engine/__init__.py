"""Continuous batching. The engine sees only token ids and block numbers; a `Runner` holds the tensors."""
