# A quadruped follows a joystick, with a privileged critic, on a CPU. Needs the envpool extra.
steps: 6_000_000
model:
  class_path: PPO
  init_args:
    actor_obs: [state]
    critic_obs: [privileged_state]
    lr: 0.001
    lr_schedule: adaptive
    gamma: 0.97
    epochs: 5
    minibatches: 4
    value_coef: 1.0
    entropy_coef: 0.002
    log_std_init: -0.7
    advantages_over: rollout
    max_grad_norm: 1.0
    hidden: [256, 128, 64]
    activation: elu
data:
  env: Go1JoystickFlatTerrain-v1
  vectorization: envpool
  env_kwargs: {num_threads: 1}
  num_envs: 32  # Each takes 80 MiB.
  rollout_steps: 192
eval:
  every: 300_000
  episodes: 20
