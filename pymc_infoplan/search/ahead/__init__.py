"""Look-ahead: optimise a sequence of actions, carry out the first, and plan again."""
