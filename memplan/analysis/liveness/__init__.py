"""The planner's alias, call-graph and liveness analyses.

The verifier has independent ones, so that one bug cannot affect both.
"""
