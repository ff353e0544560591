"""Reads regexes, GBNF and Lark, and writes them in the dialect of Lark that llguidance takes."""
