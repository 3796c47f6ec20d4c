"""Decides what each step computes. Nothing here touches a tensor."""
