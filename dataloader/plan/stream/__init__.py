"""The plan for a stream: its lanes, and the readers that go through them."""
