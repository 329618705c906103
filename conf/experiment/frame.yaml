# @package _global_
# Henaff et al. (2011), section 3.3: 512 atoms on whole frames.
experiment: frame
bands:
  width: null
coder:
  atoms: 512
  sparsity: 0.3
