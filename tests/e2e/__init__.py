"""Tests of whole fleets, with real processes, models, clients and installs."""
