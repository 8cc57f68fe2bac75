"""A differential test: programs are made up from a seed, and must give with us what fork gives.

idioms/, values.py   what a program is made of. To add an idiom, see idioms/idiom.py.
programs.py          a seed becomes a program
rendering.py         a program becomes files and cells
running.py           those run under fork, stock spawn and our warm modes
judging.py           the results become verdicts
shrinking.py         a failure becomes a small program
__main__.py          the command
site-packages/       what runs in the notebook's process and its workers
"""
