"""Checks and measurements that need another database beside StarDB."""
