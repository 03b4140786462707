"""The parts of a sandbox's store on disk, which ../store.py puts together.

sandbox_dirs  names and locks each sandbox's folder; catalog lists them
objects       holds files and folders by digest; capture fills it, and restore reads it back
state         replaces the state file in one step, and deletes what that file no longer names
snapshots     the state file's rows for snapshots
baseline      works out the tree that a sandbox's changes are counted from
"""
