"""How bytes get from one process to another: messages, sockets and shared memory."""
