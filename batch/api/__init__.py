"""The Files, Uploads and Batch APIs, and the batches that start from a queue message or the inbox."""
