"""Utilities for every layer: type aliases, threads, time units and atomic writes."""
