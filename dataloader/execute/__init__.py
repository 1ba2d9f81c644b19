"""Making batches from orders, in a worker or in the trainer."""
