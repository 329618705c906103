# @package _global_
# Shift-invariant coding of the raw waveform: bases of 8 ms.
defaults:
  - override /frontend: waveform
  - override /coder: sisc
  - override /training: excerpts

experiment: sisc_waveform
bands:
  width: null
coder:
  atoms: 16
  length: 64
  excerpt: 512
  sparsity: 0.1
pooling:
  power: 0.5
