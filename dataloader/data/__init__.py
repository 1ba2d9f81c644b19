"""Datasets and their verbs, fields, batches and randomness."""
