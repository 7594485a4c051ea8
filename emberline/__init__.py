"""The core that the handler and the batch worker share. It takes a request and produces the reply."""
