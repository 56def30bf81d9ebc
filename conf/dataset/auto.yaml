# The data of the run in `model.path`, or else built-in prompts: `reviews` for the demonstration, and `complaints` under
# a reward of your choice.
auto: true
