"""Reducers for the values that plain pickle refuses or gets wrong, and `per_worker`.

A reducer runs in the sending process. Like `__reduce__`, it returns a function and the arguments
with which the receiver rebuilds the value. There is one file for each outside library or kind of
handle. opencv.py is the simplest, and arrays.py and tensors.py matter most.

To add a reducer, add a file like the following. Nothing else needs an edit:

    from nbsafeloader.pickling.reducer_registry import reducer_for

    @reducer_for("somelib:Stemmer")
    def reduce_stemmer(stemmer, destination):
        return type(stemmer), (stemmer.language,)

* Every file here is imported, whichever libraries are installed. So name the class in a string,
  and import its library only inside functions.
* Return NotImplemented to leave a value to its own pickling. Raise `SendProblem` if it cannot be
  sent: the child then gets a placeholder, which raises if it is used.
* `destination` says who will read the pickle, and `reducer_for` has options for subclasses and
  for queue messages.
* An object that a child must open or load again from a file belongs in readers/, which also checks
  that the file is still the same.

A *step* is a call that runs as the pickle loads: see base/pickle_steps.py.
This package may import pickling/, memory/ and base/.
"""
