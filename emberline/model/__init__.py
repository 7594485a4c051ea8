"""Loads and runs models. `spec` describes a model; `cpu`, `torch` and `transformers` run it.

This is the only package that imports torch. Start with `loading.py`, which chooses how a model is run.
"""
