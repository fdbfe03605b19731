"""The command line: its flags, its subcommands, and every change to process-wide state."""
