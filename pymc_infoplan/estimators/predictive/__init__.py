"""The distribution of an outcome given each particle and each action."""
