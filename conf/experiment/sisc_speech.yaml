# @package _global_
# Shift-invariant coding for speech: finer in frequency, with shorter bases.
defaults:
  - sisc
  - _self_

experiment: sisc_speech
frontend:
  sample_rate: 16000
  n_bins: 64
  contrast:
    bins: 17
    frames: 3
    floor: 0.7
    floor_frames: 65
coder:
  length: 3
  sparsity: 0.7
pooling:
  statistics: [mean]
