defaults:
  - detect_defaults
  - common
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  help:
    template: |
      psd-detect: print when each class occurs in long recordings, and write that to events.csv.

        psd-detect model=run input=field.wav
        psd-detect model=run input=recordings annotations=audacity    or raven, or lab
        psd-detect model=run input=field.wav threshold=0.7 shortest=0.5 gap=2
        psd-detect model=run input=recordings export_clips=true       each event as audio
        arecord -f S16_LE -r 22050 | psd-detect model=run input=-     live

      input= is a file, a directory, a CSV manifest, or - for standard input.
      threshold= is the minimum score of an event. Events under shortest= seconds are dropped, and
      those of one class within gap= seconds are merged. The defaults are selected in training.
      sample_rate= is the rate of a pipe of mono 16-bit samples with no header.
      events.csv has a timestamp column if a file's name or metadata gives its start time.
      An interrupted run resumes when it is given the same output_dir.
      Also: output_dir=, device=, workers=, data.columns.path=, data.audio_dir=.
