"""Rows in memory, and the few statements that read and write them in batches. It decides nothing about a run."""
