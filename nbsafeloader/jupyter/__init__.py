"""Magics and the panel: the only room that imports IPython or ipywidgets."""
