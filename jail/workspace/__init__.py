"""A jail's files: copying them in, listing, keeping and applying changes, and snapshots."""
