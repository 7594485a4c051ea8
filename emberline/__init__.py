"""What the handler and the batch worker share: a request in, a stream of deltas out."""
