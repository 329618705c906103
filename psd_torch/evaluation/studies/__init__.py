"""The two self-taught learning experiments of Grosse et al. (2007)."""
