"""The processes that make batches, and those that look after them."""
