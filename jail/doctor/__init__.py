"""What `pyjail doctor` tries on this host."""
