"""`env=agent`: the user's own function or command, which reaches the policy through OpenAI's chat completions."""
