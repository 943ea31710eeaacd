"""A site indexer, built from workflows."""
