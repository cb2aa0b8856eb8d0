site_name: lightning_rl
# Pages link to each other's files, so that the site can also be read without a server.
use_directory_urls: false
hooks: [tools/site_hooks.py]
theme:
  name: material
  font: false  # The default fetches fonts from the web.
  features: [navigation.tabs, navigation.sections, content.code.copy, search.highlight]
plugins:
  - search:
      separator: '[\s\-,:=()\[\]/]+|\.(?!\d)'  # So that a flag or a metric is found by any of its parts.
extra_css: [site.css]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: /source/
nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guides:
      - Get started:
          - guides/install.md
          - guides/train-on-your-environment.md
          - guides/choose-an-algorithm.md
          - guides/configure-a-run.md
          - guides/my-agent-doesnt-learn.md
          - guides/move-from-stable-baselines3.md
          - guides/use-from-python.md
      - Work with runs:
          - guides/track-runs.md
          - guides/stop-and-resume.md
          - guides/evaluate-a-policy.md
          - guides/tune-and-compare.md
          - guides/deploy-a-policy.md
          - guides/train-faster.md
      - Harder problems:
          - guides/add-an-exploration-bonus.md
          - guides/reach-goals.md
          - guides/learn-from-data.md
          - guides/train-on-many-tasks.md
          - guides/learn-a-world-model.md
          - guides/use-a-batched-simulator.md
          - guides/train-several-agents.md
      - Add your own code:
          - guides/use-your-own-network.md
          - guides/write-a-callback-or-extension.md
          - guides/write-an-algorithm.md
  - Reference:
      - Overview: reference.md
      - reference/glossary.md
      - reference/commands.md
      - Options of fit: reference/options.md
      - Algorithm options: reference/model-options.md
      - Python API: reference/python.md
      - reference/presets.md
      - reference/configuration.md
      - reference/environments.md
      - reference/networks.md
      - reference/algorithms.md
      - reference/dreamer.md
      - reference/combinations.md
      - reference/metrics.md
      - reference/run-folder.md
      - reference/mlflow.md
      - reference/resuming.md
      - reference/evaluation.md
      - reference/studies.md
      - reference/export.md
      - reference/lightning.md
      - reference/scaling.md
      - reference/simulators.md
      - reference/agents.md
      - reference/tasks.md
      - reference/exploration.md
      - reference/goals.md
      - reference/vae.md
      - reference/offline.md
      - reference/datasets.md
      - reference/limits.md
      - reference/architecture.md
  - Results:
      - Overview: results/index.md
      - results/speed.md
      - results/scores.md
      - results/agents.md
      - results/simulators.md
      - results/dreamer.md
      - results/exploration.md
      - results/tasks.md
      - results/offline.md
      - results/goals.md
