# @package branches.onset
# Attacks: patches of 2 octaves × 46 ms, on the main front end.
defaults:
  - /branch_base@_here_
  - _self_

frontend: ${frontend}
bands: {width: 12, frames: 8, stride: 4}
whitening: {keep: 64, strength: 0.5}
coder:
  sparsity: 1.5
