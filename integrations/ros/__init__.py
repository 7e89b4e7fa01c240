"""For ROS 2: messages as values, a recorder of topics, and the import of bags. Only that needs the `ros` extra."""

from .importing import Imported, import_bag, is_bag
from .messages import to_message, to_value
from .recorder import Recorder

__all__ = ["Imported", "Recorder", "import_bag", "is_bag", "to_message", "to_value"]
