"""Turn a notebook's definitions into a Python file, for `%%spawnable` and for export.

Workers do not need this package: they get definitions by pickling. It runs only in the notebook.

While cells run, history.py records which statement made each class and function (a *definition*),
and provenance.py records which globals depend on the machine, such as DEVICE or a variable of the
environment. To write a file, dependencies.py finds all that some definitions need, and composer.py
puts that in order as source. modules.py does so for `%%spawnable`, and export.py for
`%nbsafeloader export`. Start with those two.

This package may import pickling, memory and base. jupyter/ connects it to IPython.
"""
