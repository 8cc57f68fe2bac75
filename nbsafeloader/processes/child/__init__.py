"""Arriving, running a job, staying for the next, and output."""
