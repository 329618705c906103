# Shared by all commands. The settings and their defaults are the dataclasses of
# psd_torch/settings/; `--cfg job` prints them. Hydra itself writes no logs and creates no directories.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${output_dir}
    subdir: ${hydra.job.num}
  callbacks:
    sweep_summary:
      _target_: psd_torch.cli.sweep.SweepSummary
