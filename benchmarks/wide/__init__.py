"""This app alone: every feature through every interface, small and large."""
