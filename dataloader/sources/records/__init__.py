"""WebDataset, TFRecord and RecordIO: files that hold one encoded sample after another."""
