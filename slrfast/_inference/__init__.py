"""Estimates, tests and intervals, computed from a `State`."""
