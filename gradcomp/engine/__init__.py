"""Runs a method's exchange: buckets, state, rounds, and taking or dropping a step."""

from gradcomp.engine.engine import Engine
from gradcomp.engine.handshake import gather_json
from gradcomp.engine.source import Outcome, Source

__all__ = ["Engine", "Outcome", "Source", "gather_json"]
