defaults:
  - cluster_defaults
  - common
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  help:
    template: |
      psd-cluster: group similar sounds without labels, and write clusters.csv and clusters.html.

        psd-cluster input=my_audio output_dir=groups
        psd-cluster input=found/events.csv cluster_count=12
        psd-cluster input=recordings data.annotated=true     the segments of their annotation files

      input= is a file, a directory or a CSV manifest; or an annotation file or a table with start
      and end, whose segments are then clustered. Long files are split into windows; windows=true
      or false does that for all files or for none. cluster_count= fixes the number of clusters.
      Once its labels are renamed, clusters.csv is a manifest for psd-train.
      Also: model=, time_expansion=, device=, workers=, data.columns.path=, data.audio_dir=.
