"""What init does with the calls that an audit, `learn` or an automatic apply has it look at."""
