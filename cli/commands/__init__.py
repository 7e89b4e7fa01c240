"""One module for each group of commands. They read arguments, call the library and print through `display`."""
