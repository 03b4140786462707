"""The only way out of a jail's network namespace. docs/network.md describes what it does."""
