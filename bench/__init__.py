"""Benchmarks of speed, memory and accuracy against other tools. Run `python -m bench --help`."""
