"""Tools for working on the project. Not part of the package."""
