"""The devices that a campaign runs on: this machine's, or a Ray cluster's."""
