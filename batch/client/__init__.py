"""The `emberline batch` commands, and the clients that run a batch locally or on a deployment."""
