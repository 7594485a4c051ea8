"""What starts and manages batches: the Batch and Uploads APIs, queue messages and the inbox."""
