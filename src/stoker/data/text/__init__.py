"""The steps from text files to token files: find, decode, parse, cut, encode, split and describe."""
