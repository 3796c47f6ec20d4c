"""What the roles say to each other: link messages, registrations and profiles."""
