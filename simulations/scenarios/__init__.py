"""What happens in a run: scenario files, the built-in ones in stories/, and the random `chaos`.

A file is validated by pydantic models, and becomes steps that drive a `Simulation`.

They may import `world`, `ledger` and `checks`.
"""
