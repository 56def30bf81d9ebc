"""What people read: the plan, progress, and tables of results."""
