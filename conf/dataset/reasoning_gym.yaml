# Generated questions from reasoning-gym. `'reward=[accuracy,format]'` also rewards the form of a reply.
_target_: exp.data.named.gym.load_gym
task: null
settings: {}
tasks: {}
curriculum: false
size: 2000
eval_size: 64
system_prompt: DeepSeekZero
system_role: system
brings: {rewards: [accuracy]}
