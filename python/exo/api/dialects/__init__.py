"""One adapter per imitated API, each onto `exo.api.generation` and `exo.api.reply`."""
