"""A study as an immutable value, and the changes to it: tell, commit, cancel and undo."""
