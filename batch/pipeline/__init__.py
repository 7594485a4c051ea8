"""The life of a batch, as records that are written once. None of it needs a model."""
