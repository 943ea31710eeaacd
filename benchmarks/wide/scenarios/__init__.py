"""The scenarios, by theme. Every module here is loaded."""
