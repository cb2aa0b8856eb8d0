seed: 0
steps: 64
init_from: null
init_weights: '*'
extensions: []
threads: null
trainer: {}
model:
  class_path: CrossQ
  init_args:
    lr: 0.001
    gamma: 0.99
    batch_size: 4
    n_step: 1
    policy_delay: 3
    temperature: 1.0
    auto_temperature: true
    target_entropy: null
    noise_correlation: 0.0
    hidden:
    - 2
    critic_hidden:
    - 2
    activation: relu
    renormalize_after: 100000
    critic_obs: null
    critic_encoder: null
    critic_encoder_kwargs: null
    lr_schedule: constant
    max_grad_norm: null
    normalize_observations: false
    frame_stack: 1
    encoder: null
    encoder_kwargs: null
    compile: auto
    images: null
    keep_shapes: false
    actor_obs: null
data:
  env: Pendulum-v1
  num_envs: 2
  env_kwargs: null
  wrappers: []
  vectorization: in_process
  rollout_steps: 8
  rollout_episodes: null
  warmup_steps: 8
  buffer_size: 24
  buffer_device: cpu
  action_repeat: 1
  time_limit: 6
  time_limit_jitter: 0.0
  reward_clip: null
  action_masks: true
  tasks: []
  task_id: false
  lifelong: null
  prefill: null
  prefill_share: null
  pretrain_updates: null
  raw_returns: null
  info_keys: []
  action_bounds: null
  autoreset: null
  random_ages: false
  single_instance: false
  columns: null
mlflow:
  experiment: lightning_rl
  tracking_uri: null
  run_name: null
  tags: null
  wait_seconds: null
  enabled: false
ratio:
  updates_per_step: 0.2
  replayed_per_step: null
vae:
  latents: null
  channels: null
  hidden:
  - 128
  keys: null
  beta: 1.0
  lr: 0.001
  batch_size: 64
  first_updates: 2000
  updates: 100
  every: 1000
  frozen: false
  init_from: null
goals:
  relabel: null
  kept: 0.2
  prior: null
explore:
  bonus: null
  scale: null
  reward_coef: null
  cap: null
  lr: null
  hidden: null
  features: null
  memory_size: null
distance:
  init_from: null
  near: 5
  far: 25
  lr: 0.001
  batch_size: 128
  updates_per_step: 0.01
  buffer_size: 100000
  hidden:
  - 128
  features: 32
  enabled: null
locomotion:
  init_from: null
  horizon: 5
  lr: 0.001
  batch_size: 128
  updates_per_step: 0.01
  buffer_size: 100000
  hidden:
  - 128
  features: 32
  enabled: null
eval:
  every: 16
  every_seconds: null
  episodes: 1
  deterministic: true
  max_steps: 200
  video: never
  background: false
  task: null
  metric: null
solved:
  at: null
  window: 25
  by: training
  retain: null
  retain_by: worst
  retain_clip: null
  metric: null
meta:
  sizes: null
  draws: null
  episodes: null
  every: null
continual:
  method: null
  strength: null
  steps_per_task: null
  episodes: 100
  reset_critic: false
  keep_replay: false
curriculum:
  teacher: null
  window: 10000
  epsilon: 0.1
  temperature: null
  absolute: true
  threshold: null
  episodes: 25
schedule:
  start: null
  fraction: 0.5
  end: null
report:
  every: null
  every_seconds: null
  batches: null
  buffer_size: null
coverage:
  every: null
  pictures: 4
  cell: 1.0
  bounds: null
  enabled: null
log:
  every: 16
  every_seconds: null
checkpoint:
  every: null
  every_seconds: null
runners:
  count: 0
  max_lag: 0
  engine: process
  ray_address: null
  ray_dashboard: false
  timeout: 300.0
  restarts: 3
