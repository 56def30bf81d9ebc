"""Code that makes questions and checks answers. It runs in a process of its own, and imports no torch."""
