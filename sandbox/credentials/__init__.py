"""Secrets that commands use and never see. Imported only by a sandbox that has a credential or a preset.

A command holds a placeholder. For a credential's hosts alone, the proxy ends the command's TLS, holds each
request to the rules, puts the secret in its header, and scrubs the secret from the reply.
"""
