"""How datasets reach their files.

A dataset's `Storage` lists them with `listing.py`, and opens each as a `File`, which reads a URL
through `remote/`. `sharded.py` is the base of the streams that have a shard for each file, and
`mapped.py` serves the datasets that read local files at random.
"""
