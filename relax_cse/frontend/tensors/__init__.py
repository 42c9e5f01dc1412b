"""A small array language on Relax, in which the converters of both model formats are written.

It keeps sizes symbolic, checks what TVM's ops take on trust, and avoids those that are wrong.
"""
