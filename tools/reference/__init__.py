"""Write docs/reference.md from the schema, conf/, the docstrings and `page.md.jinja`. `make reference` runs it."""
