# The reward that the data brings: `accuracy` for rows with short answers, `code` for rows with tests, `instructions`
# for rows in IFEval's layout, or `env` in an environment that gives rewards. Other data needs a choice.
auto: true
