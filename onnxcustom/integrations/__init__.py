"""Bridges to other libraries. Each module is imported only by those who use it."""
