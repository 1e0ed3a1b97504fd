"""/v1/admin: what only an admin key may do. Jobs and usage are here too, for every tenant."""
