"""Batches between hosts."""
