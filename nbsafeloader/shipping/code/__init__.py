"""Functions, classes and modules that no import would find as they now stand."""
