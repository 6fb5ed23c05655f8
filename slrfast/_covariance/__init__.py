"""Robust covariances of the estimates."""
