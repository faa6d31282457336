"""A shard's side of replication: its place in the view, and catching up."""
