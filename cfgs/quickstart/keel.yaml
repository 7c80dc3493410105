# Keel with its default settings and no class prior. It reads the source statistics of the fitted model.
_BASE_: quickstart/base
MODEL:
  ADAPTATION: keel
