"""Lists an app's routes, so that a test can call every one."""

import re

OPEN_PATHS = ("/health", "/ready")
SIGN_IN_PATHS = ("/auth/methods", "/auth/sign-in", "/auth/callback", "/auth/sign-out")


def routes_of(app):
    return [
        (method, re.sub(r"\{.*?\}", "x", route.path))
        for route in app.routes
        for method in route.methods
    ]
