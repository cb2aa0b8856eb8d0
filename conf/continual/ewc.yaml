# continual/plain, with elastic weight consolidation.
steps: 90_000
model:
  class_path: PPO
  init_args:
    lr: 1e-3
    gae_lambda: 0.9
    epochs: 8
    batch_size: 256
    normalize_observations: false  # Drifting statistics would forget too, whatever the weights do.
    entropy_coef: 0.03
    activation: relu
data:
  env: CartPole-v1
  time_limit: 200
  num_envs: 8
  rollout_steps: 64
  task_id: true
  tasks:
    - name: normal
    - name: reversed
      scale: {force_mag: -1}
    - name: permuted
      wrappers: [{lightning_rl.envs.wrappers.Permute: {order: [2, 3, 0, 1]}}]
eval:
  every: 5120
solved:
  at: 180
continual:
  method: ewc
