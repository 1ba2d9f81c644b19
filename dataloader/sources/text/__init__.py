"""Text that is read by line or by file, and files of token ids."""
