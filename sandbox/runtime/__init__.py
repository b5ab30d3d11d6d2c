"""A started sandbox: its launchers in use, their commands' streams and variables, limits and clean-up."""
