"""Converts between text and tokens: chat templates, structured outputs, detokenizing and reply parsing."""
