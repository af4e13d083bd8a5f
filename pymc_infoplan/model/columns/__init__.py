"""The columns of a table that a model has built in, made into its inputs."""
