"""From YAML groups and overrides to one typed, checked `RunConfig`."""
