"""The adapters, under the name that plug-ins may know them by. They are written in `opkiln.peers`."""

from opkiln.peers.adapters.base import Adapter
from opkiln.peers.adapters.registry import ADAPTERS, PLUG_IN_GROUP, find_adapter

__all__ = ["ADAPTERS", "PLUG_IN_GROUP", "Adapter", "find_adapter"]
