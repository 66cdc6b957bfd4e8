"""Verifiers for memory plans and rewrites. They share no liveness code with the planner."""
