"""The built-in transforms, exported by `dataloader.transforms`."""
