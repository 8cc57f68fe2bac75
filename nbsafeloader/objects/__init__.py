"""Walking an object graph, whose code a module is, and the pieces of a pickle."""
