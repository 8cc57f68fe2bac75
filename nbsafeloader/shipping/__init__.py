"""Objects to a parcel and back: code, buffers, process state and diagnosis."""
