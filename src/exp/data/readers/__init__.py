"""From a path or a hub id to rows. Nothing here knows what the columns mean."""
