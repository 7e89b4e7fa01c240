"""Records tool calls, so that an action is neither repeated nor skipped."""
