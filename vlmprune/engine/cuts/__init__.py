"""Dropping image tokens between two decoder layers."""
