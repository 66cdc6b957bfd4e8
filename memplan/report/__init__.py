"""Renders a plan as text, JSON, SVG or HTML."""
