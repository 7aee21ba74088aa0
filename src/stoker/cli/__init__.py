"""The command line: flags in, settings to a job, an exit status out."""
