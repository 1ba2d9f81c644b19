"""Who makes which batch: a pure state machine, and a thin server around it."""
