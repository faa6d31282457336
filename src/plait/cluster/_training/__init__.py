"""What runs inside a job: collectives, and optimizers that step together on all ranks."""
