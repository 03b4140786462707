"""The public functions and classes, and the life of one run (run.py) that they all share."""
