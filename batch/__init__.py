"""Files and batches, kept in a store and driven through a queue."""
