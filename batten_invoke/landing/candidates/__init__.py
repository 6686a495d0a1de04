"""Merge candidates: rebasing submissions onto trunk, and resolving or describing conflicts."""
