"""The trainer's side: `Loader`, `serve`, `connect` and the bounded queue."""
