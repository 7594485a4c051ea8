"""Continuous batching over plain integers. Tensors live behind the `Runner` interface."""
