# The benchmark's workload on a batched simulator: ppo/batched with smaller networks.
steps: 2_457_600
model:
  class_path: PPO
  init_args:
    lr: 0.001
    lr_schedule: adaptive
    epochs: 5
    minibatches: 4
    value_clip: 0.2
    value_coef: 1.0
    entropy_coef: 0.005
    advantages_over: rollout
    max_grad_norm: 1.0
    adam_eps: 1.0e-8
    hidden: [64, 64]
    activation: elu
    compile: true
data:
  env: lightning_rl.envs.builtin.servos:Servos
  num_envs: 4096
  rollout_steps: 24
  random_ages: true
eval:
  every: 0
