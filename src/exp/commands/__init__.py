"""The subcommands of `exp`, one in each file. Each imports what it needs, so that `exp ls` stays quick."""
