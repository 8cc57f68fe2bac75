"""Hooks for outside libraries, one file for each. `shim.py` finds them by listing this folder.

A file may define either or both of:

- `PATCHES`, a dict from a module's name to a function that patches it. The function is called with
  the patch registry once the user has imported that module. `Patches.wrap` passes the original as
  the first argument of each wrapper.
- `plan(process, method)`, which returns a `StartPlan` if it recognises a process that is starting.

`accelerate.py` is a short example. An adapter imports its library only inside its functions, since
it is imported with the extension. Those in `shim.LARGE_ADAPTERS` wait for their libraries instead.

This package may import any other but `jupyter`.
"""
