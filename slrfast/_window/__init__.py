"""Rolling, expanding and discounted fits."""
