"""The declarations that come with the package."""
from kernelpick.engines.launches.tiles import Tiles
SHIPPED: list[Tiles] = []
