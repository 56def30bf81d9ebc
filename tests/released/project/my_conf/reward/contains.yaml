contains:
  _target_: released_parts.Contains
