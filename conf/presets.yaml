# Everything that differs between models. A checkpoint's metadata names its preset, and preset= chooses another.
defaults:
  - preset: gepard
