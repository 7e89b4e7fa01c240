"""The transport: it drives a `Machine` over NATS, and knows nothing of what the messages mean.

`network` is a device's side, and `connection` what it shares with the service. It imports only proto and `environment`.
"""
