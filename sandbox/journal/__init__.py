"""What commands changed, and how to put it back.

    recorder   in the broker: logs each change before it happens, and keeps what it would destroy
    scan/      where there is no broker, writes the same log by comparing two scans
    replay     folds a log into its net changes
    git/       turns those to refs, reflogs and the index into the files that undo them
    plan       compares the changes with the files as they are now; `guard` watches over protected names
    restore    carries a plan out
    journal    one sandbox's side, with roll-back; `history` keeps turns for `undo`, in a `store`

The broker imports this package, so nothing is imported here.
"""
