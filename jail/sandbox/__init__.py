"""The life of one sandbox: its jail, its stored files and its policy."""
