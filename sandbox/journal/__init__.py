"""What commands changed, and how to put it back.

Recording
    recorder    in the broker: logs each change before it happens, and keeps what it would destroy
    writers     tells it who has a file open: the command, or a program of the user's
    scan/       where there is no broker, writes the same log by comparing two scans
    store       the logs and kept files on disk, in a `segment` for each turn or undo
    turns       begins and ends turns; `history` adds the public undo and diff
    journal     one sandbox's side, which also rolls a refused command back

Undoing, which `undo` drives
    replay      folds a log into its net `changes`
    git/        turns those to refs, reflogs and the index into the files that undo them
    undo_plan   compares the changes with the files as they are now; `guard` checks protected names
    restore     carries a plan out

The broker imports this package, so nothing is imported here.
"""
