"""SQLAlchemy's engines, sessions, tables and models. web.py has the reducer."""
