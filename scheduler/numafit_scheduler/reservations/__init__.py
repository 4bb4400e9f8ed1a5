"""Reservations, as far as a scheduler has to honour them."""
