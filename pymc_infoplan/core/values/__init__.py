"""Options and parts of a study as plain values."""
