"""What a workflow is made of: handlers, options and the plan of each step. Nothing here uses a database."""
