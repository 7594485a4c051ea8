"""Triton's source. No argument that varies from step to step is specialised on, so each compiles once."""
