"""Turns files into rows: finds the inputs, undoes their packaging, and cuts them into pieces."""
