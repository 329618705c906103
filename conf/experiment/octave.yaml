# @package _global_
# Henaff et al. (2011), section 3.4: 128 atoms on each of four octaves.
experiment: octave
bands:
  width: ${frontend.bins_per_octave}
