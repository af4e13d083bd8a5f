"""What a score means. A criterion turns a belief and candidates into scores."""
