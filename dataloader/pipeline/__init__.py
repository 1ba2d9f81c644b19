"""What the batches are. Nothing here knows a socket or a process."""
