# @package branches.pretrained
# The pooled hidden states of a frozen network. It also works beside model=.
frontend:
  kind: pretrained
  sample_rate: ${frontend.sample_rate}
  network: ???
  layer: -1
  revision: null
  network_sample_rate: null
  block_seconds: 5.0
coder: {kind: none}
pooling:
  rectify: none
  statistics: [mean, std, max]
