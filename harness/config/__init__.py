"""Options, the parser, and finding the classes that they name. Nothing here trains."""
