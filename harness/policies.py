"""Tells a controller of a policy, as whatever runs a cluster file does."""

import time

import httpx
from msgspec import json

from corral.policy import Policy
from corral.protocol.cluster_token import cluster_headers
from corral.protocol.membership import API_PREFIX, Report


def publish(controller, **sections):
    """Report a policy once. Gateways keep it when the report's lease ends."""
    policy = Policy.model_validate(sections).model_dump_json()
    report = json.encode(Report("d-test", policy=policy, policy_time=time.time()))
    url = f"{controller}{API_PREFIX}/reports/d-test"
    httpx.put(url, content=report, headers=cluster_headers(), trust_env=False).raise_for_status()
    return Policy.model_validate_json(policy)
