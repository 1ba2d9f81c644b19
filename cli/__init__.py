"""The `dataloader` command."""
