"""The private home: a folder that commands write as their own, through which a few real things show.

Commands control all in it. So we follow no link in there, read no file of it, and run nothing from it.
"""
