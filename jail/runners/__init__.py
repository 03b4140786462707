"""Start a plan. Every runner hands back a `cell.Cell`, so the layers above are written once."""
