"""Everything that needs IPython or ipywidgets: the extension, the magics, the panel and the demo.

Start with extension.py, which `%load_ext` runs. A magic parses its arguments and calls a plain
function of another package. This package may import any other. No other imports IPython, except
when a child first calls `display()`.
"""
