"""Working out what a run would be given, without running it."""
