"""Finding, and copying, all that a module holds."""
