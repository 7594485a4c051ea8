"""Runs a model in torch, on any device: the KV pool, the lean decoder, sampling, and the GPU kernels."""
