"""The dashboard, and a campaign's report. Only `routes` needs FastAPI."""
