"""`exp.train` and `exp.load`: runs from a script or a notebook."""
