"""Splits one ONNX model into one ONNX model per rank, and runs the ranks."""

from ._datum import KeptState
from ._error import Error
from ._planning import Plan, partition, plan
from ._session import Port, Session, State

__all__ = ["Error", "KeptState", "Plan", "Port", "Session", "State", "partition", "plan"]
