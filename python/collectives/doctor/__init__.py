"""`densecoll doctor`: checks an installation, and says how to mend it.

It must run when the extension does not load, so modules that need that are imported late.
"""
