"""The trainer's side: connections, tables, and an optimizer for plait models."""
