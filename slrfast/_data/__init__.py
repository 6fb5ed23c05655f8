"""Conversion of arrays, tables and streams to batches of aligned, typed columns."""
