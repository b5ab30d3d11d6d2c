"""Small things that every part uses: careful file access, the diagnostic log, threads and a disk cache."""
