from .arguments import Commands


def register(commands: Commands) -> None:
    pass
