"""From the URL of an image in a request to its file and the tokens that it becomes."""
