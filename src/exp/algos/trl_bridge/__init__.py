"""Everything that touches the private methods of TRL's trainers. Tests hold it to stock TRL's results."""
