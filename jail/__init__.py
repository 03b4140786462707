"""Run untrusted programs in a jail, with the interface of `subprocess`."""
