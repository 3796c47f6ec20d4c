"""The routes for people: signing in, their own keys, and their chats."""
