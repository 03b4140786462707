"""Writing changes to the host: all of them or none, even if the process is killed.

planner     compares the edits with the host's files, and makes steps or reports conflicts
branch      plans a new git branch in place of the files
journal     records the steps on disk, runs them, and recovers after a crash
steps       the passes over the steps; swap replaces one entry, using rename
attributes  carries owners and ACLs over to a file's replacement
git_locks   holds git's lock files meanwhile
notice      tells the user of a wait or a recovery
"""
