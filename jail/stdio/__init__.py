"""The descriptors that a program gets, and the relays behind them."""
