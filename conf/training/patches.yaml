# For several branches of whitened patches.
defaults:
  - default

dictionary:
  steps: 400
  batch_size: 512
  learning_rate: 0.06
  pool: 102400
  passes: 2
  iterations: 12
encoder:
  steps: 300
  learning_rate: 0.006
  pool: 15360
  passes: 5
  iterations: 40
classifier:
  max_windows: 20000
