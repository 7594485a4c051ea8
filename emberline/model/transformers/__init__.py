"""Runs a model through transformers' own modules: other architectures, embeddings and images."""
