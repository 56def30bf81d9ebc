_target_: released_parts.phrases
