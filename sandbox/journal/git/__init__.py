"""Undoes git by meaning: the refs, reflog lines and index entries that commands changed. Git is never run.

The files that hold them are shared with the user, and `git gc` moves their content about.
"""
