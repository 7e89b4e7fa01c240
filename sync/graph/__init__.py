"""Ancestry and rewinds: which nodes come before which, and which still count. Pure; imports only `proto`."""
