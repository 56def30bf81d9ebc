# With -m: run the jobs in rounds, and stop those that are behind on held-out reward. See docs/search.md.
name: halving
factor: 3 # each round keeps one setting in so many, and trains it so many times as far
