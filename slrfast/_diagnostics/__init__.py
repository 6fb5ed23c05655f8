"""Residuals, influence, tests of the model's assumptions, and the data for plots."""
