"""The life of one run, from its call to its receipt."""
