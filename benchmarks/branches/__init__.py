"""What one branch costs, beside what it costs in another checkout."""
