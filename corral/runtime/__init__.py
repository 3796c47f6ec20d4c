"""What any role needs to run: a server, child processes, and links to outside services."""
