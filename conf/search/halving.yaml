# Run the jobs in rounds, and stop those that are behind on held-out reward.
name: halving
factor: 3
