"""DyNet's operations, one family a file."""
