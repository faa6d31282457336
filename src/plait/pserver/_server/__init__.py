"""The server's side: starting its process, and the shards that run in it."""
