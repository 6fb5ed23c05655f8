"""Execution of a reduction over rows on this process's threads."""
