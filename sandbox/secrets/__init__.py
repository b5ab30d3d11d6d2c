"""Finds the secrets in the folders that commands share with the user."""
