"""What a model is: its files, configuration, tensors, KV cache shape and size. Nothing here imports torch."""
