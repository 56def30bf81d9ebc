# Your agent, run once for each sample. It calls the policy through OpenAI's chat completions: see docs/agents.md.
_target_: exp.environments.agents.program.Agent
function: null # an import path, such as my_module.solve; it may name example, base_url, api_key and model
command: null # or any program; it gets OPENAI_BASE_URL, OPENAI_API_KEY and OPENAI_MODEL, and the row on its input
max_turns: 16 # calls of the model in an episode
threads: 1 # episodes at once of a function that is not async, which must then be thread-safe
