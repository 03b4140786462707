"""Comparing paths as text, without touching the disk."""


def within(path: str, folder: str) -> bool:
    """Whether `path` is `folder` or lies beneath it. Resolve symlinks and ".." in both first."""
    return f"{path}/".startswith(folder.rstrip("/") + "/")
