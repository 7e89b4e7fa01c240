"""Channel values as bytes and back: the serializer, the classes that it allows, and the parts that are stored.

It imports nothing else of the integration.
"""
