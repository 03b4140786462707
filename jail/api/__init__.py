"""The public functions and classes: their signatures, and the checking of their arguments."""
