# @package _global_
# Henaff et al. (2011), footnote 1: seven octaves that overlap by half.
experiment: octave_overlap
bands:
  width: 24
  step: 12
