"""Describe foreign ops, layouts and types to the planner, without editing their dialect."""

from memplan.hook_usage import track_usage
from memplan.interfaces import behaviour, footprint, foreign, shapes
from memplan.interfaces.behaviour import Behaviour, Regions, Token, behaviour_of
from memplan.interfaces.footprint import buffer_bytes, element_alignment, element_bytes
from memplan.interfaces.foreign import Place

describe = track_usage(behaviour.describe)
describe_allocation = track_usage(foreign.describe_allocation)
describe_bufferization = track_usage(foreign.describe_bufferization)
describe_container = track_usage(foreign.describe_container)
describe_element = track_usage(footprint.describe_element)
describe_execution = track_usage(foreign.describe_execution)
describe_layout = track_usage(footprint.describe_layout)
describe_shape = track_usage(shapes.describe_shape)

__all__ = [
    "Behaviour",
    "Place",
    "Regions",
    "Token",
    "behaviour_of",
    "buffer_bytes",
    "describe",
    "describe_allocation",
    "describe_bufferization",
    "describe_container",
    "describe_element",
    "describe_execution",
    "describe_layout",
    "describe_shape",
    "element_alignment",
    "element_bytes",
]
