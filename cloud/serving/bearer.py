"""The check of a bearer token, for the service's HTTP port and the inspector."""

import hmac


def bears_token(authorization: str | None, token: str) -> bool:
    """Whether the value of an Authorization header is `Bearer` and this token."""
    scheme, _, given = (authorization or "").partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(errors="replace"), token.encode())
