"""What the app costs in this checkout, beside what it costs in another."""
