"""One file for each kind of value that plain pickle refuses or gets wrong.

Every file here is loaded, so each imports its library only inside its functions.
"""
