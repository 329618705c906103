# @package branches.rhythm
# A second layer, on patches of the main branch's pooled codes: 1.5 s under multiscale.
defaults:
  - /branch_base@_here_
  - _self_

source: main
pooled: {merge: 2, n_bins: 16}
bands: {frames: 16}
whitening: {keep: 128, strength: 0.5}
coder:
  atoms: 256
  sparsity: 1.5
