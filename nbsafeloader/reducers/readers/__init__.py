"""Reducers for native file readers that a child opens again, with one file for each library.

Each file gives `reopening.reduce_reader` a function that opens the reader, and one that describes
it, so that the child can check that its new reader is the same. openslide.py is the simplest.

A reader that keeps its file open finds it with `ReaderFile.of_open_file`. One that reads the file
once, as a model does, must call `ReaderFile.before_reading` as it opens: see onnxruntime.py.

A reader may not show the arguments that it was opened with. Its file then has `PATCHES`, as those
in adapters/ do, to record them. shim.py imports this whole folder for that, so keep imports light.
"""
