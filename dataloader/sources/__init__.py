"""The built-in datasets, exported by `dataloader.datasets`."""
