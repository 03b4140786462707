"""Programs that are forks of a Python whose imports are done."""
