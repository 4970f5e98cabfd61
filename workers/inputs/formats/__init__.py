"""The formats that rows come in."""
