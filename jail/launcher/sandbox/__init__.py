"""The processes that let one jail run many jobs."""
