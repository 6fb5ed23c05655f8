"""Results formatted as text, HTML and data frames."""
