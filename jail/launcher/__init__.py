"""What runs in the helper processes. Standard library only.

    caller --- launcher          forking.py: forks jails on request, and never sees a job
       |          `- init        init.py: PID 1 of one jail; builds it, then supervisor.py
       |              `- program program.py: confines itself, waits, then runs one job
       `--- a socket to each

Most jails have a worker (worker.py) between the launcher and init, whose memory they borrow in
place of a fork. In a sandbox, init (lasting.py) forks one supervisor for each call. spec.py holds
what the caller sends, and wire.py how it travels.
"""
