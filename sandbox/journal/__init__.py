"""What commands changed, and how to put it back.

    recorder   in the broker: logs each change before it happens, and keeps what it would destroy
    replay     folds a log into its net changes
    plan       compares those with the files as they are now
    restore    carries a plan out

The broker imports this package, so nothing is imported here.
"""
