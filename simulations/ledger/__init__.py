"""An outside record of what was written, erased and revoked, which shares no code with what it judges."""
