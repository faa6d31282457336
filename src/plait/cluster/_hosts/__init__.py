"""Preparing hosts: the cluster file, running programs on hosts, `check` and `setup`."""
