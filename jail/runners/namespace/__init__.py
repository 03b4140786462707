"""The jail runner: a launcher, its spare jails, and a sandbox's jail."""
