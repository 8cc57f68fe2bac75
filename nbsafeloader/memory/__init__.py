"""Low-level access to memory, files and OS handles, for sending data to another process.

Start with view_blocks.py, which finds the memory to send for arrays and tensors, and handles.py,
which passes descriptors along with a pickle. loader_cache.py keeps a loader's large data between
epochs. regions.py and open_files.py find the file behind a memory map or a descriptor.

This package may import only base/.
"""
