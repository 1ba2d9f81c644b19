"""What batch k of an epoch holds, and how a position is saved. Nothing here does I/O."""
