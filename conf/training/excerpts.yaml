# For shift-invariant coding, where an example is an excerpt of many frames.
defaults:
  - default

dictionary:
  steps: 20
  batch_size: 64
  pool: 4096
  iterations: 30
encoder:
  steps: 200
  batch_size: 16
  learning_rate: 0.001
  pool: 320
  passes: 10
  iterations: 60
