# No environment: one reply to each prompt.
{}
