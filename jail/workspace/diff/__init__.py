"""Finding, keeping, judging and showing changes. Nothing here writes to the workspace.

scan           finds the edits that a run made; changeset pairs edits with their contents
kept           stores a run's changes; unrecorded notes the runs that left no receipt
applied_paths  records what a sandbox has applied, which its next diff starts from
triage         decides what an apply would do with each edit, asking hazards and caches
renames        pairs deleted files with added ones
patch          words the result as a diff, with hunks; counts sums it up in a few words
"""
