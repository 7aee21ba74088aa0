"""The command line: flags in, settings to a function, an exit status out."""
