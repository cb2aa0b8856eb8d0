"""Compiling, processes and Ray; and every use of another library's private names."""
