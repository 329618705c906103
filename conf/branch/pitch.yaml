# @package branches.pitch
# Notes and chords: the paper's octaves, from C1 to C9.
defaults:
  - /branch_base@_here_
  - _self_

frontend:
  kind: constant_q
  sample_rate: ${frontend.sample_rate}
  hop_length: 512
  n_bins: 192
  bins_per_octave: 24
  fmin: 32.703
  compression: sqrt
  contrast: {bins: 5, frames: 9}
bands: {width: 24, stride: 2}
whitening: null
coder:
  sparsity: 0.3
pooling:
  rectify: abs
