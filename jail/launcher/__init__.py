"""What runs in the helper processes. Standard library only.

    caller --- launcher ---- init ---- program
                  `--- supervisor

The launcher (launcher.py) forks an init for each jail, and never sees a job. init builds the jail
(build.py), gives up its rights (confine.py), starts the program (program.py) and waits for it
(init.py). The supervisor (supervisor.py) stays outside, and holds every jail to its deadline and
its limits. The caller has a socket to each of the three: spec.py holds what it sends, and wire.py
how that travels.

The files at this level, with kernel/, are the default boundary. The folders hold the rest.
"""
