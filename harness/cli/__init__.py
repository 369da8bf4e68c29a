"""Arguments in, messages and exit status out."""
