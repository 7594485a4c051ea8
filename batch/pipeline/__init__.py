"""The stages of a batch that need no model, from order to result files, and the records that track them."""
