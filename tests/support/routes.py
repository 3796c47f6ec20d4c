"""Lists an app's routes, so that a test can call every one."""

import re


def routes_of(app):
    return [
        (method, re.sub(r"\{.*\}", "x", route.path))
        for route in app.routes
        for method in route.methods
    ]
