# Find a secret number from hints. Use with `dataset=episodes reward=env`.
_target_: exp.environments.guess.GuessTheNumber
highest: 8
max_turns: 4
