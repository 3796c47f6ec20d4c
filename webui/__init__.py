"""The browser UI: a Gradio app that is an ordinary client of the gateway."""

import os

# Before Gradio is imported, which reads them.
os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
os.environ["GRADIO_SSR_MODE"] = "False"
