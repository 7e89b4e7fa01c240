"""A thread in its flow: recording LangGraph's puts as events, and reading them back. It may import `encoding`."""
