"""Renaming a folder that comes from an overlay's lower layer.

An overlay refuses that with EXDEV unless it has `redirect_dir`, which an ordinary user cannot turn
on. So the filter shows each rename to init (calls.py). For such a folder, init pauses the program
(pause.py) and forks a helper, which rebuilds the folder in the upper layer (rebuild.py). Then the
kernel runs the program's own call. Nothing here decides whether a call is allowed.
"""
