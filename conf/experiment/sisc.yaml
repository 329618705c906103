# @package _global_
# Grosse et al. (2007): bases that span a spectrogram's channels and shift in time.
defaults:
  - override /frontend: mel
  - override /coder: sisc
  - override /training: excerpts

experiment: sisc
frontend:
  hop_length: 256
  n_fft: 512
  n_bins: 32
  compression: sqrt
  contrast:
    bins: 9
    frames: 33
    floor: 0.5
    floor_frames: 33
    epsilon: 0.002
bands:
  width: null
pooling:
  rectify: split
  statistics: [mean, std]
  power: 0.5
