"""Typed columns, group keys and names: the values that states and the kernel are built from."""
