"""What init does with the calls that a full audit or an automatic apply has it look at."""
