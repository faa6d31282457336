"""Code that runs on the hosts, which may not have plait yet.

A `Session` sends each module as text. So each stands alone, on the standard library of Python 3.8,
and its functions take and return what JSON can hold.
"""
