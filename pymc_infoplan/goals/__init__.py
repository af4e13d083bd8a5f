"""What a score means. A goal turns a belief and candidates into scores."""
