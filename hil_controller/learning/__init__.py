"""Orchestration of identification, synthesis and verification: from recordings to a verified policy.

Nodes import `result`, so this file imports nothing.
"""
