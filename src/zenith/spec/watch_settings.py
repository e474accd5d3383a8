"""How a run watches itself, and whom it tells."""

from zenith.spec.settings import Settings


class WatchSettings(Settings):
    pass
