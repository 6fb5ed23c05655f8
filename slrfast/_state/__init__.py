"""Sufficient statistics: their array layout, merging and serialization."""
