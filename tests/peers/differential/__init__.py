"""Seeded random SQL, sent to StarDB and to PostgreSQL with PostGIS."""
