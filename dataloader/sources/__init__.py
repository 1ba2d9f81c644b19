"""The built-in datasets, exported by `dataloader.datasets`.

| Folder | Holds |
|---|---|
| `derived/` | Datasets that are made of others: mixes, concats, and parts |
| `tables/` | Hive, CSV and JSONL |
| `text/` | Lines of text, and files of tokens |
| `records/` | WebDataset, TFRecord and RecordIO |
| `files/` | How all of those find, open and download their files |

The other datasets are in this folder itself.
"""
