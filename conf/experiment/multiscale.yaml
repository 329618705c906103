# @package _global_
# Five branches over the full range. The settings at the top level are those of the branch `main`,
# patches of 2 octaves × 186 ms. Drop one with branches.NAME=null; add one with +branch=rhythm.
defaults:
  - /branch@branches.onset: onset
  - /branch@branches.pitch: pitch
  - /branch@branches.timbre: timbre
  - /branch@branches.gesture: gesture
  - override /classifier: svm_wide
  - override /training: patches

experiment: multiscale
frontend:
  hop_length: 128
  n_bins: 48
  bins_per_octave: 6
  fmin: 41.2  # E1
  contrast:
    bins: 9
    frames: 65
bands:
  width: 12
  frames: 8
  merge: 4
  stride: 2
whitening:
  keep: 64
  strength: 0.5
coder:
  sparsity: 2.0
pooling:
  rectify: split
  power: 0.5
