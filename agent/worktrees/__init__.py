"""Work in a copy of the project, and changes as one patch.

    files          lists and reads a project's files through a sandbox
    baseline       those files as they were at the start, and what has changed since
    clone          gives a copy a git repository of its own
    dependencies   lets a copy use the packages that are installed in the source
    merge          brings changes into another checkout, all or none
    worktree       a copy's life: made, in use, applied, removed

Commands can write git's settings and attributes, so git only ever runs inside a sandbox here.
"""
