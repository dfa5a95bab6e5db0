"""The `rankwise` command: one module per subcommand."""
