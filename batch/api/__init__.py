"""Starts and manages batches: the Batch and Uploads APIs, users' queue messages and the inbox.

The Files API's logic is in `batch/storage/files.py`, because the pipeline writes result files through it.
"""
