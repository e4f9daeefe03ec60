"""Campaigns from models' configs, and from other projects' lists of shapes."""
