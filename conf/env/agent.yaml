# Your agent, run once for each sample. It calls the policy through OpenAI's chat completions.
_target_: exp.environments.agents.program.Agent
function: null
command: null
max_turns: 16
threads: 1
