"""Reading from URLs. Each of these files asks the next:

| File | Does |
|---|---|
| `download.py` | Looks like an open file, and fetches ranges ahead of its reader |
| `objects.py` | Gives any range of one version, from `cache.py` or `scratch.py` if they have it |
| `systems.py` | Calls fsspec, tries again, and keeps credentials out of errors |
| `web.py` | Makes the HTTP requests whose status and headers fsspec would hide |
"""
