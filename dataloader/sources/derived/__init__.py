"""Datasets that are made of others: `mix` and `concat`, and `select`, `take` and `split`."""
