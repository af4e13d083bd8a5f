"""The changes to a study, such as tell, commit, cancel and undo."""
