"""The syntaxes of a call's arguments. Each is read into JSON, written, and made a grammar."""
